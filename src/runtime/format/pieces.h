#pragma once

// A model's weights come in pieces, so that builds for several targets, and the models of one process, can share those
// that are equal.

#include <vector>

#include "support/bytes.h"

namespace treadle {

struct Piece {
  Bytes bytes;  ///< Has a size but no data if it was left in its file.
  uint64_t checksum = 0;
  int64_t file_offset = 0;
};

/// The checksum of the checksums of 8 MiB blocks. Going by blocks lets a mapped file be checked without making all of
/// it resident: most rows of an embedding table are never read.
uint64_t weights_checksum(const Bytes& weights);

/// One block of memory for pieces of these sizes, and the part of it for each.
std::vector<Bytes> allocate_pieces(const std::vector<int64_t>& sizes);

/// Replaces each piece by an equal one that the process holds already, and offers the others to later models. The
/// pieces must lie in memory from `Bytes::allocate`, of which each is given back once no model holds it.
void share_pieces(std::vector<Piece>& pieces);

}  // namespace treadle
