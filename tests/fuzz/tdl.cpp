// All of loading but the code itself, which is trusted.

#include "fuzzing.h"
#include "runtime/arguments.h"
#include "runtime/format/image.h"
#include "support/hash.h"

void treadle::fuzz(const Bytes& bytes) {
  // A mutation rarely gets past a checksum, so for half of all sizes of the front, the checksum is made to match.
  constexpr int64_t kChecksum = 2;
  constexpr int64_t kFrontSize = 3;
  if (bytes.size() >= 64) {
    const auto front = static_cast<uint64_t>(read_scalar(DType::U64, bytes.data(), kFrontSize).i);
    if (front >= 8 * kFrontSize && front % 2 == 0) {
      const uint64_t sum = checksum(bytes.view().substr(0, front).substr(8 * kFrontSize));
      write_scalar(DType::U64, bytes.data(), kChecksum, {.i = static_cast<int64_t>(sum)});
    }
  }
  const Signature signature = open_image(bytes, Checks::AllButWeights).signature;
  std::vector<TensorView> inputs;
  for (const TensorInfo& input : signature.inputs) {
    TensorView& view = inputs.emplace_back(TensorView{input.dtype});
    for (const Dimension& dimension : input.shape) view.shape.push_back(dimension.size < 0 ? 2 : dimension.size);
  }
  check_inputs(signature, inputs);
  open_image(bytes);
}
