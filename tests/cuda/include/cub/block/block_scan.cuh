#pragma once

namespace cub {

enum Algorithm { BLOCK_SCAN_WARP_SCANS };

template <class Item, int kThreads, Algorithm>
class BlockScan {
 public:
  struct TempStorage {
    Item items[kThreads];
  };

  explicit BlockScan(TempStorage& storage) : items_(storage.items) {}

  /// Like CUB's, it folds as a tree, and leaves the storage in use until the caller's next barrier.
  template <class Fold>
  void InclusiveScan(Item input, Item& output, Fold fold) {
    const int thread = threadIdx.x;
    items_[thread] = input;
    __syncthreads();
    for (int step = 1; thread == 0 && step < kThreads; step *= 2) {
      for (int i = kThreads - 1; i >= step; --i) items_[i] = fold(items_[i - step], items_[i]);
    }
    __syncthreads();
    output = items_[thread];
  }

 private:
  Item* items_;
};

}  // namespace cub
