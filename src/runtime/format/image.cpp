#include "runtime/format/image.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "runtime/abi.h"
#include "support/error.h"
#include "support/file.h"
#include "support/hash.h"

namespace treadle {
namespace {

constexpr std::string_view kMagic = "\x89TDL\r\n\x1a\n";
constexpr uint64_t kFormatVersion = 2;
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

struct PieceEntry {
  Extent place;
  uint64_t checksum;
};

struct BuildEntry {
  uint64_t abi_version;
  Extent signature;
  Extent code;
  /// Where its `PieceEntry`s are. Format 1 has its only one here, which makes an entry one word longer.
  Extent pieces;
};

size_t entry_size(const Header& header) {
  return sizeof(BuildEntry) + (header.format_version == 1 ? sizeof(uint64_t) : 0);
}

template <class Record>
Record record_at(const Bytes& bytes, size_t offset) {
  Record record{};
  std::memcpy(&record, bytes.data() + offset, sizeof record);
  return record;
}

template <class Record>
std::string_view raw_bytes(const Record& record) {
  return {reinterpret_cast<const char*>(&record), sizeof record};
}

uint64_t front_checksum(const Bytes& bytes, const Header& header) {
  return checksum(bytes.view().substr(0, header.front_size).substr(offsetof(Header, front_size)));
}

/// `bytes` starts a file of this size, and holds its front if that fits the file.
Header checked_header(const Bytes& bytes, uint64_t size) {
  if (size == 0) fail("the file is empty");
  if (!is_image(bytes.view()) && !kMagic.starts_with(bytes.view()))
    fail("not a compiled Treadle model (.tdl); an ONNX model has to be compiled first");
  if (bytes.view().size() < sizeof(Header)) fail("the file is truncated: it ends inside its header");
  const auto header = record_at<Header>(bytes, 0);
  if (header.format_version > kFormatVersion)
    fail("saved by a newer Treadle, in format {}; this one reads up to {}", header.format_version, kFormatVersion);
  const bool has_front = header.front_size >= sizeof header && header.front_size <= bytes.view().size();
  if (has_front && (header.format_version == 0 || front_checksum(bytes, header) != header.front_checksum))
    fail("the file is damaged: its code does not match its checksum");
  if (size < header.file_size) fail("the file is truncated: it has {} bytes of {}", size, header.file_size);
  if (size > header.file_size) fail("the file is damaged: it has {} bytes, but should have {}", size, header.file_size);
  if (!has_front || header.builds == 0 || header.builds > (header.front_size - sizeof header) / entry_size(header))
    fail("the file is damaged: its header does not fit it");
  return header;
}

/// Without the data of their weights.
std::vector<Build> builds_in(const Bytes& front, uint64_t file_size) {
  const Header header = checked_header(front, file_size);
  std::vector<Build> builds;
  // Each build has its own list, so what the lists claim is bounded by the front.
  uint64_t listed = 0;
  for (uint64_t i = 0; i < header.builds; ++i) {
    const auto require = [&](bool fits) {
      if (!fits) fail("the file is damaged: the parts of build {} do not fit it", i);
    };
    const auto part = [&](const Extent& extent) {
      require(extent.lies_within(sizeof header, header.front_size));
      return front.share(front.view().substr(extent.offset, extent.size));
    };
    const uint64_t at = sizeof header + (i * entry_size(header));
    const auto entry = record_at<BuildEntry>(front, at);
    const Bytes list =
        part(header.format_version == 1 ? Extent{at + offsetof(BuildEntry, pieces), sizeof(PieceEntry)} : entry.pieces);
    listed += list.size();
    const size_t count = list.size() / sizeof(PieceEntry);
    require(listed <= header.front_size && (count == 1 || entry.abi_version >= abi::kFirstWithPieces));
    Build& build = builds.emplace_back(Build{entry.abi_version, part(entry.signature), part(entry.code), {}});
    for (size_t number = 0; number < count; ++number) {
      const auto [place, sum] = record_at<PieceEntry>(list, number * sizeof(PieceEntry));
      require(place.lies_within(header.front_size, header.file_size) && place.offset % kAlignment == 0);
      build.weights.push_back({{nullptr, static_cast<int64_t>(place.size)}, sum, static_cast<int64_t>(place.offset)});
    }
  }
  return builds;
}

bool is_intact(const Piece& piece) { return weights_checksum(piece.bytes) == piece.checksum; }

void check_weights(const Image& image, Checks checks) {
  if (checks == Checks::All && !std::ranges::all_of(image.build().weights, is_intact))
    fail("the file is damaged: its weights do not match their checksum");
}

/// The front of a file, or as much of its start as shows what is wrong with it.
Bytes read_front(const FileReader& file) {
  const auto read_start = [&](uint64_t wanted) {
    const Bytes bytes = Bytes::allocate(static_cast<int64_t>(wanted));
    return bytes.share(bytes.view().substr(0, file.read(bytes.data(), 0, bytes.size())));
  };
  Bytes start = read_start(sizeof(Header));
  if (start.size() != sizeof(Header) || !is_image(start.view())) return start;
  const uint64_t size = record_at<Header>(start, 0).front_size;
  return size > sizeof(Header) && size <= static_cast<uint64_t>(file.size()) ? read_start(size) : start;
}

/// Returns whether the file still had that many bytes there.
bool read_piece(const FileReader& file, Piece& piece, const Bytes& place) {
  piece.bytes = place;
  return file.read(place.data(), piece.file_offset, place.size()) == place.size();
}

Bytes data_of(Piece piece, const Image& image) {
  if (piece.bytes.data()) return piece.bytes;
  if (!read_piece(*image.file, piece, Bytes::allocate(piece.bytes.size())) || !is_intact(piece))
    fail("{}: the file is damaged, or has changed since it was loaded, and it held the weights for other CPUs",
         image.file->path());
  return piece.bytes;
}

}  // namespace

Build create_build(const Signature& signature, std::string_view code, const Bytes& weights,
                   const std::vector<int64_t>& starts) {
  Build build{abi::kAbiVersion, Bytes::copy(encode_signature(signature)), Bytes::copy(code), {}};
  for (size_t i = 0; i < starts.size(); ++i) {
    const int64_t end = i + 1 < starts.size() ? starts[i + 1] : weights.size();
    const Bytes piece = weights.share(weights.view().substr(starts[i], end - starts[i]));
    build.weights.push_back({piece, weights_checksum(piece)});
  }
  share_pieces(build.weights);
  return build;
}

Image image_of(std::vector<Build> builds) {
  std::optional<Image> image;
  for (size_t i = 0; i < builds.size(); ++i) {
    if (builds[i].abi_version > abi::kAbiVersion) continue;
    Signature signature = at_place("the file is damaged", [&] { return decode_signature(builds[i].signature.view()); });
    const bool is_runnable = missing_from_cpu(signature).empty();
    if (is_runnable || !image) image = {.chosen = i, .signature = std::move(signature)};
    if (is_runnable) break;
  }
  if (!image) {
    fail("saved by a newer Treadle, for runtime interface {}; this one has {}", builds[0].abi_version,
         abi::kAbiVersion);
  }
  image->builds = std::move(builds);
  return std::move(*image);
}

std::vector<std::string> targets_of(const Image& image) {
  std::vector<std::string> targets;
  for (const Build& build : image.builds) {
    if (build.abi_version > abi::kAbiVersion) continue;
    const Signature signature = decode_signature(build.signature.view());
    std::string& target = targets.emplace_back(target_of(signature));
    for (const std::string& feature : signature.cpu_features) target += "+" + feature;
  }
  return targets;
}

ImageBytes::ImageBytes(const Image& image) : parts_(1) {
  uint64_t end = sizeof(Header) + (image.builds.size() * sizeof(BuildEntry));
  const auto next = [&](uint64_t size) { return Extent{std::exchange(end, end + size), size}; };
  std::string entries;
  for (const Build& build : image.builds) {
    entries += raw_bytes(BuildEntry{build.abi_version, next(build.signature.size()), next(build.code.size()),
                                    next(build.weights.size() * sizeof(PieceEntry))});
  }
  const int64_t front_size = size_ = round_up(static_cast<int64_t>(end), kWeightAlignment);

  std::map<uint64_t, std::pair<int64_t, std::string_view>> written;
  const auto write_once = [&](const Piece& piece) {
    const Bytes data = data_of(piece, image);
    const auto known = written.find(piece.checksum);
    if (known != written.end() && known->second.second == data.view()) return known->second.first;
    if (size_ % kAlignment != 0) size_ += parts_.emplace_back(Bytes::zeros(kAlignment - (size_ % kAlignment))).size();
    written[piece.checksum] = {size_, parts_.emplace_back(data).view()};
    return std::exchange(size_, size_ + data.size());
  };
  for (const Build& build : image.builds) {
    entries.append(build.signature.view()).append(build.code.view());
    for (const Piece& piece : build.weights)
      entries +=
          raw_bytes(PieceEntry{{static_cast<uint64_t>(write_once(piece)), piece.bytes.view().size()}, piece.checksum});
  }

  Header header{
      {}, kFormatVersion, 0, static_cast<uint64_t>(front_size), static_cast<uint64_t>(size_), image.builds.size()};
  std::ranges::copy(kMagic, header.magic);
  const Bytes& front = parts_[0] = Bytes::zeros(front_size);
  std::ranges::copy(entries, std::ranges::copy(raw_bytes(header), front.data()).out);
  header.front_checksum = front_checksum(front, header);
  std::ranges::copy(raw_bytes(header), front.data());
}

std::vector<std::string_view> ImageBytes::parts() const {
  std::vector<std::string_view> views;
  for (const Bytes& part : parts_) views.push_back(part.view());
  return views;
}

bool is_image(std::string_view bytes) { return bytes.starts_with(kMagic); }

bool is_image_file(const std::string& path) { return file_starts_with(path, kMagic); }

int64_t save_image(const Image& image, const std::string& path) {
  if (!is_image_file(path)) {
    image.sources.require_different_from(path);
    require_replaceable(path, "a compiled model", ".tdl");
  }
  const ImageBytes bytes(image);
  write_file(path, bytes.parts(), Durability::OnDisk, image.sources.permissions());
  return bytes.size();
}

Image open_image(const Bytes& bytes, Checks checks) {
  Image image = image_of(builds_in(bytes, bytes.size()));
  for (Build& build : image.builds) {
    for (Piece& piece : build.weights)
      piece.bytes = bytes.share(bytes.view().substr(piece.file_offset, piece.bytes.size()));
  }
  check_weights(image, checks);
  return image;
}

Image open_image(const std::shared_ptr<const FileReader>& file, Checks checks) {
  if (file->size() == 0) return open_image(file->read_all(), checks);
  Image image = image_of(builds_in(read_front(*file), file->size()));
  std::vector<Piece>& pieces = image.builds[image.chosen].weights;
  std::vector<int64_t> sizes;
  for (const Piece& piece : pieces) sizes.push_back(piece.bytes.size());
  const std::vector<Bytes> places = allocate_pieces(sizes);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (!read_piece(*file, pieces[i], places[i])) fail("the file is truncated: it ends inside its weights");
  }
  check_weights(image, checks);
  share_pieces(pieces);
  if (image.builds.size() > 1) image.file = file;
  return image;
}

}  // namespace treadle
