#include "fuzzing.h"
#include "ir/parser.h"
#include "ir/printer.h"

void treadle::fuzz(const Bytes& bytes) { str(parse_kernel(bytes.view())); }
