#include "cli/npy.h"

#include <algorithm>
#include <charconv>

#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

std::string type_code(DType dtype) {
  const char kind = dtype == DType::BF16 || is_tiny(dtype) ? 'V'
                    : is_float(dtype)                      ? 'f'
                    : is_signed(dtype)                     ? 'i'
                    : is_unsigned(dtype)                   ? 'u'
                                                           : 'b';
  return fmt::format("{}{}", kind, size_of(dtype));
}

/// The header from the start of a key's value on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t start = header.find_first_not_of(" :'\"", std::min(header.find(key), header.size()) + key.size());
  if (start == std::string_view::npos) fail("the .npy header is damaged: it has no {}", key);
  return header.substr(start);
}

DType parse_type(std::string_view descriptor) {
  for (auto dtype = DType::Bool; dtype <= DType::F64; dtype = static_cast<DType>(static_cast<int>(dtype) + 1)) {
    if (descriptor.ends_with(type_code(dtype)) && descriptor.size() <= 3) return dtype;
  }
  fail("the .npy element type {} is not supported", quote(descriptor));
}

std::vector<int64_t> parse_shape(std::string_view text) {
  if (!text.starts_with('(') || text.find(')') == std::string_view::npos)
    fail("the .npy header is damaged: its shape is not a tuple");
  text = text.substr(1, text.find(')') - 1);
  std::vector<int64_t> shape;
  for (size_t at = text.find_first_not_of(" ,L"); at != std::string_view::npos;
       at = text.find_first_not_of(" ,L", at)) {
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + text.size(), shape.emplace_back());
    if (error != std::errc()) fail("the .npy header is damaged: its shape is ({})", text);
    at = end - text.data();
  }
  return shape;
}

}  // namespace

Tensor parse_npy(const Bytes& bytes) {
  const std::string_view all = bytes.view();
  if (all.starts_with("PK")) fail("this is an .npz archive; save each array on its own with numpy.save");
  if (!all.starts_with(kMagic) || all.size() < 12) fail("not a NumPy .npy file");
  const DType length_type = all[kMagic.size()] == 1 ? DType::U16 : DType::U32;
  const size_t start = kMagic.size() + 2 + size_of(length_type);
  const size_t length = read_scalar(length_type, &all[kMagic.size() + 2], 0).i;
  if (length > all.size() - start) fail("the .npy file is truncated: it ends inside its header");
  const std::string_view header = all.substr(start, length);
  const std::string_view data = all.substr(start + length);

  std::string_view descriptor = value_of(header, "descr");
  descriptor = descriptor.substr(0, descriptor.find_first_of("'\""));
  TensorView view{parse_type(descriptor), parse_shape(value_of(header, "shape")), {}, bytes.share(data).data()};
  const int64_t needed = element_count(view.shape) * size_of(view.dtype);
  if (std::ssize(data) < needed)
    fail("the .npy file is truncated: it has {} bytes of data, but its shape needs {}", data.size(), needed);
  if (value_of(header, "fortran_order").starts_with("True")) {
    for (size_t axis = 0; axis < view.shape.size(); ++axis)
      view.strides.push_back(element_count(std::span(view.shape).first(axis)));
  }
  Tensor tensor = copy_to_tensor(view);
  for (int64_t offset = 0; descriptor.starts_with('>') && offset < needed; offset += size_of(view.dtype)) {
    std::ranges::reverse(std::span(tensor.bytes.data() + offset, size_of(view.dtype)));
  }
  return tensor;
}

void write_npy(const std::string& path, const Tensor& tensor) {
  const std::string shape = join(tensor.shape, [](int64_t size) { return std::to_string(size) + ","; }, " ");
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
                                   size_of(tensor.dtype) == 1 ? '|' : '<', type_code(tensor.dtype), shape);
  constexpr int64_t kPreamble = 10;
  header.resize(round_up(kPreamble + std::ssize(header) + 1, 64) - kPreamble - 1, ' ');
  header += '\n';
  const char version_and_length[] = {1, 0, static_cast<char>(header.size() % 256),
                                     static_cast<char>(header.size() / 256)};
  write_file(path, {kMagic, {version_and_length, sizeof version_and_length}, header, tensor.bytes.view()});
}

}  // namespace treadle::cli
