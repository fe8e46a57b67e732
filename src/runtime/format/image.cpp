#include "runtime/format/image.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "runtime/abi.h"
#include "support/error.h"
#include "support/file.h"
#include "support/hash.h"

namespace treadle {
namespace {

constexpr std::string_view kMagic = "\x89TDL\r\n\x1a\n";
constexpr uint64_t kFormatVersion = 1;
constexpr int64_t kWeightAlignment = 4096;

struct Header {
  char magic[8];
  uint64_t format_version;
  uint64_t front_checksum;  ///< Of the rest of the front.
  uint64_t front_size;      ///< The front is all that comes before the first weights.
  uint64_t file_size;
  uint64_t builds;  ///< So many entries follow the header.
};

struct Extent {
  uint64_t offset;
  uint64_t size;

  bool lies_within(uint64_t begin, uint64_t end) const {
    return offset >= begin && offset <= end && size <= end - offset;
  }
};

/// The model, compiled for one target.
struct Build {
  uint64_t abi_version;
  Extent signature;
  Extent code;
  Extent weights;
  uint64_t weights_checksum;
};

template <class Record>
Record record_at(const Bytes& bytes, size_t offset) {
  Record record{};
  std::memcpy(&record, bytes.data() + offset, sizeof record);
  return record;
}

uint64_t front_checksum(const Bytes& bytes, const Header& header) {
  return checksum(bytes.view().substr(0, header.front_size).substr(offsetof(Header, front_size)));
}

/// The checksum of the checksums of 8 MiB blocks. Going by blocks lets a mapped file be checked without making all of
/// it resident: most rows of an embedding table are never read.
uint64_t weights_checksum(const Bytes& weights) {
  constexpr int64_t kBlock = 8 << 20;
  std::string sums;
  for (int64_t offset = 0; offset < weights.size(); offset += kBlock) {
    const Bytes block = weights.share(weights.view().substr(offset, kBlock));
    const uint64_t sum = checksum(block.view());
    sums.append(reinterpret_cast<const char*>(&sum), sizeof sum);
    release_file_pages(block);
  }
  return checksum(sums);
}

Image parts_of(const Bytes& bytes, const Build& build) {
  const auto part = [&](const Extent& extent) { return bytes.share(bytes.view().substr(extent.offset, extent.size)); };
  return {bytes, decode_signature(part(build.signature).view()), part(build.code), part(build.weights)};
}

Header checked_header(const Bytes& bytes) {
  const auto size = static_cast<uint64_t>(bytes.size());
  if (size == 0) fail("the file is empty");
  if (!is_image(bytes.view()) && !kMagic.starts_with(bytes.view()))
    fail("not a compiled Treadle model (.tdl); an ONNX model has to be compiled first");
  if (size < sizeof(Header)) fail("the file is truncated: it ends inside its header");
  const auto header = record_at<Header>(bytes, 0);
  if (header.format_version > kFormatVersion)
    fail("saved by a newer Treadle, in format {}; this one reads up to {}", header.format_version, kFormatVersion);
  const bool has_front = header.front_size >= sizeof header && header.front_size <= size;
  if (has_front && (header.format_version == 0 || front_checksum(bytes, header) != header.front_checksum))
    fail("the file is damaged: its code does not match its checksum");
  if (size < header.file_size) fail("the file is truncated: it has {} bytes of {}", size, header.file_size);
  if (size > header.file_size) fail("the file is damaged: it has {} bytes, but should have {}", size, header.file_size);
  if (!has_front || header.builds == 0 || header.builds > (header.front_size - sizeof header) / sizeof(Build))
    fail("the file is damaged: its header does not fit it");
  return header;
}

}  // namespace

Image create_image(const Signature& signature, std::string_view code, int64_t weight_bytes) {
  const std::string encoded = encode_signature(signature);
  Build build{abi::kAbiVersion, {sizeof(Header) + sizeof(Build), encoded.size()}};
  build.code = {build.signature.offset + encoded.size(), code.size()};
  const uint64_t front = round_up(static_cast<int64_t>(build.code.offset + code.size()), kWeightAlignment);
  build.weights = {front, static_cast<uint64_t>(weight_bytes)};
  Header header{{}, kFormatVersion, 0, front, front + weight_bytes, 1};
  std::ranges::copy(kMagic, header.magic);
  const Bytes bytes = Bytes::zeros(static_cast<int64_t>(header.file_size));
  std::memcpy(bytes.data(), &header, sizeof header);
  std::memcpy(bytes.data() + sizeof header, &build, sizeof build);
  std::ranges::copy(code, std::ranges::copy(encoded, bytes.data() + build.signature.offset).out);
  return parts_of(bytes, build);
}

void seal(const Image& image) {
  auto header = record_at<Header>(image.bytes, 0);
  auto build = record_at<Build>(image.bytes, sizeof header);
  build.weights_checksum = weights_checksum(image.weights);
  std::memcpy(image.bytes.data() + sizeof header, &build, sizeof build);
  header.front_checksum = front_checksum(image.bytes, header);
  std::memcpy(image.bytes.data(), &header, sizeof header);
}

bool is_image(std::string_view bytes) { return bytes.starts_with(kMagic); }

bool is_image_file(const std::string& path) { return file_starts_with(path, kMagic); }

void save_image(const Image& image, const std::string& path) {
  if (!is_image_file(path)) {
    image.sources.require_different_from(path);
    require_replaceable(path, "a compiled model", ".tdl");
  }
  write_file(path, {image.bytes.view()}, Durability::OnDisk, image.sources.permissions());
}

Image open_image(const Bytes& bytes, Checks checks) {
  const Header header = checked_header(bytes);
  std::optional<Image> chosen;
  uint64_t expected = 0;
  for (uint64_t i = 0; i < header.builds; ++i) {
    const auto build = record_at<Build>(bytes, sizeof header + (i * sizeof(Build)));
    if (build.abi_version > abi::kAbiVersion) continue;
    if (!build.signature.lies_within(sizeof header, header.front_size) ||
        !build.code.lies_within(sizeof header, header.front_size) ||
        !build.weights.lies_within(header.front_size, header.file_size) || build.weights.offset % kWeightAlignment != 0)
      fail("the file is damaged: the parts of build {} do not fit it", i);
    Image image = at_place("the file is damaged", [&] { return parts_of(bytes, build); });
    const bool is_runnable = missing_from_cpu(image.signature).empty();
    if (is_runnable || !chosen) {
      chosen = std::move(image);
      expected = build.weights_checksum;
    }
    if (is_runnable) break;
  }
  if (!chosen) {
    fail("saved by a newer Treadle, for runtime interface {}; this one has {}",
         record_at<Build>(bytes, sizeof header).abi_version, abi::kAbiVersion);
  }
  if (checks == Checks::All && weights_checksum(chosen->weights) != expected)
    fail("the file is damaged: its weights do not match their checksum");
  return std::move(*chosen);
}

}  // namespace treadle
