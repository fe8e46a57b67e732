#pragma once

#include <atomic>
#include <span>

#include "runtime/context.h"
#include "runtime/format/signature.h"
#include "runtime/growing_block.h"
#include "support/tensor.h"

namespace treadle {

/// The tensors that one series of calls keeps. It serves one thread at a time; a second gets an `Error`. Whatever fails
/// leaves it as it was.
class State {
 public:
  /// It refers to the signature. Its sizes are settled by the first call.
  explicit State(const Signature& signature);
  /// The copy and the original go on without affecting each other.
  State(const State& other);
  State& operator=(const State&) = delete;

  /// Gives a tensor a value, of the dtype and shape that the source model's input has.
  void set(std::string_view name, const TensorView& value);
  /// The size of the axis along which it grows. Zero if it has none.
  int64_t length() const;
  void truncate(int64_t length);
  /// Row `i` of the batch becomes what row `rows[i]` was.
  void select(std::span<const int64_t> rows);
  void reset();

 private:
  friend class StateCall;

  /// Holds the state for one thread.
  class Lock {
   public:
    explicit Lock(const State& state);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { is_busy_ = false; }

   private:
    std::atomic<bool>& is_busy_;
  };

  struct Slot {
    TensorView view;  ///< As it is stored.
    /// One of these owns the elements. Only the code of a tensor that is in place writes to them, so copies of a state
    /// share the others.
    std::shared_ptr<GrowingBlock> block;
    Bytes bytes;

    /// Whether it has a value yet.
    explicit operator bool() const { return block || bytes.data(); }
  };

  /// With elements that are not written yet.
  static Slot allocate(const StateInfo& info, std::vector<int64_t> shape);
  static Slot import(const StateInfo& info, const TensorView& value);
  static Slot first_value(const StateInfo& info, const std::map<std::string, int64_t>& sizes);
  int64_t length_now() const;

  const Signature& signature_;
  std::vector<Slot> slots_;
  mutable std::atomic<bool> is_busy_ = false;
};

/// A model's signature as its code sees it: with the tensors of its state before its other inputs and outputs.
Signature with_state_arrays(const Signature& signature);

/// One call's use of a state. Unless it is committed, its changes are undone.
class StateCall {
 public:
  StateCall(State& state, std::span<const TensorView> inputs);
  StateCall(const StateCall&) = delete;
  StateCall& operator=(const StateCall&) = delete;
  ~StateCall();

  /// The state's tensors, and then the call's own.
  const std::vector<TensorView>& inputs() const { return inputs_; }
  /// How many of the code's outputs are for the state.
  size_t outputs() const { return updated_ + ranges_.size(); }
  int64_t bytes() const;

  /// As `Call::output`, for one of those. `allocate` gives memory that the state has no part in.
  std::span<char> output(int64_t number, const int64_t* shape, Context& context,
                         const std::function<std::span<char>()>& allocate);
  /// Takes the state's results out of all those of the code.
  void commit(std::vector<Tensor>& results);

 private:
  struct Saved {
    size_t slot;
    int64_t first;
    Tensor rows;
  };

  void save_rows(size_t slot, Context& context);
  TensorView rows_of(size_t slot, int64_t first, int64_t count) const;

  State& state_;
  State::Lock lock_;
  std::vector<size_t> opened_;  ///< The slots that had no value.
  std::vector<TensorView> inputs_;
  size_t updated_ = 0;
  /// For each tensor that is overwritten: its slot, and the output with the range of its rows.
  std::vector<std::pair<size_t, const int64_t*>> ranges_;
  std::vector<std::vector<int64_t>> shapes_;  ///< The next one of each tensor that is in place.
  std::vector<Saved> saved_;
};

}  // namespace treadle
