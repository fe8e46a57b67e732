// The reader, and the importers of all ops.

#include "fuzzing.h"
#include "onnx/import.h"

void treadle::fuzz(const Bytes& bytes) { onnx::import_model(onnx::read_model(bytes, std::nullopt)); }
