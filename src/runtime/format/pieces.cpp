#include "runtime/format/pieces.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "runtime/threads/forks.h"
#include "support/file.h"
#include "support/hash.h"

namespace treadle {
namespace {

/// A part of a block. It gives its pages back when it goes, since other parts may keep the block for long.
class OfferedPiece {
 public:
  explicit OfferedPiece(Bytes bytes) : bytes_(std::move(bytes)) {}
  OfferedPiece(const OfferedPiece&) = delete;
  OfferedPiece& operator=(const OfferedPiece&) = delete;
  ~OfferedPiece() {
    const int64_t page = getpagesize();
    const auto lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(bytes_.data()) % page);
    const int64_t whole = (bytes_.size() - lead) / page * page;
    if (whole > 0) madvise(bytes_.data() + lead, whole, MADV_DONTNEED);
  }

  static Bytes bytes_of(const std::shared_ptr<OfferedPiece>& piece) {
    return {std::shared_ptr<char>(piece, piece->bytes_.data()), piece->bytes_.size()};
  }

 private:
  Bytes bytes_;
};

/// By checksum. Never destroyed, since other threads may still load models while the process exits.
auto& offered_pieces() {
  static auto* const all = new std::map<uint64_t, std::weak_ptr<OfferedPiece>>;
  return *all;
}

std::shared_ptr<OfferedPiece> find_offered(uint64_t sum) {
  const std::scoped_lock lock(fork_safe_mutex(&offered_pieces()));
  const auto found = offered_pieces().find(sum);
  return found == offered_pieces().end() ? nullptr : found->second.lock();
}

}  // namespace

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

std::vector<Bytes> allocate_pieces(const std::vector<int64_t>& sizes) {
  int64_t total = 0;
  for (const int64_t size : sizes) total += round_up(size, kAlignment);
  const Bytes block = Bytes::allocate(total);
  std::vector<Bytes> parts;
  int64_t offset = 0;
  for (const int64_t size : sizes) {
    parts.push_back(block.share(block.view().substr(offset, size)));
    offset += round_up(size, kAlignment);
  }
  return parts;
}

void share_pieces(std::vector<Piece>& pieces) {
  std::vector<Piece*> own;
  std::vector<int64_t> sizes;
  for (Piece& piece : pieces) {
    const std::shared_ptr<OfferedPiece> known = find_offered(piece.checksum);
    if (known && OfferedPiece::bytes_of(known).view() == piece.bytes.view()) {
      piece.bytes = OfferedPiece::bytes_of(known);
    } else {
      own.push_back(&piece);
      sizes.push_back(piece.bytes.size());
    }
  }
  // The rest move together, so that their old block goes whole, with its huge pages.
  if (own.size() < pieces.size()) {
    const std::vector<Bytes> places = allocate_pieces(sizes);
    for (size_t i = 0; i < own.size(); ++i) {
      const OfferedPiece old(own[i]->bytes);
      std::ranges::copy(own[i]->bytes.view(), places[i].data());
      own[i]->bytes = places[i];
    }
  }
  const std::scoped_lock lock(fork_safe_mutex(&offered_pieces()));
  std::erase_if(offered_pieces(), [](const auto& entry) { return entry.second.expired(); });
  for (Piece* piece : own) {
    const auto offered = std::make_shared<OfferedPiece>(piece->bytes);
    piece->bytes = OfferedPiece::bytes_of(offered);
    offered_pieces().try_emplace(piece->checksum, offered);
  }
}

}  // namespace treadle
