#include "cli/npy.h"

#include "fuzzing.h"

void treadle::fuzz(const Bytes& bytes) { cli::parse_npy(bytes); }
