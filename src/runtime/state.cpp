#include "runtime/state.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "runtime/arguments.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

using Kind = StateUpdate::Kind;

/// From the stored order of axes to the source model's.
template <class Item>
std::vector<Item> in_source_order(std::vector<Item> items, const StateUpdate& update) {
  if (update.grows) std::rotate(items.begin(), items.begin() + 1, items.begin() + update.axis + 1);
  return items;
}

template <class Item>
std::vector<Item> in_stored_order(std::vector<Item> items, const StateUpdate& update) {
  if (update.grows) std::rotate(items.begin(), items.begin() + update.axis, items.begin() + update.axis + 1);
  return items;
}

std::vector<int64_t> row_major_strides(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

bool fits(const std::vector<Dimension>& declared, std::span<const int64_t> shape) {
  return std::ranges::equal(declared, shape, [](const Dimension& d, int64_t n) { return d.size < 0 || d.size == n; });
}

void note_sizes(const TensorInfo& info, const TensorView& view, std::map<std::string, int64_t>& sizes) {
  for (size_t axis = 0; axis < view.shape.size(); ++axis) sizes.emplace(info.shape[axis].name, view.shape[axis]);
}

}  // namespace

State::Lock::Lock(const State& state) : is_busy_(state.is_busy_) {
  if (is_busy_.exchange(true)) fail("the state is in use by another call; give each thread a state of its own");
}

State::State(const Signature& signature) : signature_(signature), slots_(signature.states.size()) {
  if (slots_.empty()) fail("the model has no state; to give it one, compile it with the option \"state\"");
}

State::State(const State& other) : signature_(other.signature_) {
  const Lock lock(other);
  slots_ = other.slots_;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    if (!slot.block) continue;
    const TensorView old = slot.view;
    slot = allocate(signature_.states[i], old.shape);
    std::memcpy(slot.view.data, old.data, old.bytes());
  }
}

State::Slot State::allocate(const StateInfo& info, std::vector<int64_t> shape) {
  Slot slot{{info.tensor.dtype, std::move(shape)}};
  if (info.is_in_place) {
    slot.block = std::make_shared<GrowingBlock>();
    slot.block->reserve(slot.view.bytes());
  } else {
    slot.bytes = Bytes::allocate(slot.view.bytes());
  }
  slot.view.data = slot.block ? slot.block->data() : slot.bytes.data();
  return slot;
}

State::Slot State::import(const StateInfo& info, const TensorView& value) {
  TensorView ordered = value;
  ordered.shape = in_stored_order(value.shape, info.update);
  ordered.strides =
      in_stored_order(value.strides.empty() ? row_major_strides(value.shape) : value.strides, info.update);
  const Tensor elements = copy_to_tensor(ordered);
  Slot slot = allocate(info, elements.shape);
  if (!info.update.is_halved) copy_to_view(elements, slot.view);
  for (int64_t i = 0; info.update.is_halved && i < elements.count(); ++i) {
    const double x = elements.get(i).f;
    write_scalar(DType::F16, slot.view.data, i,
                 {.f = std::isfinite(x) ? std::clamp(x, -kLargestHalf, kLargestHalf) : x});
  }
  return slot;
}

State::Slot State::first_value(const StateInfo& info, const std::map<std::string, int64_t>& sizes) {
  std::vector<int64_t> shape;
  for (const Dimension& d : info.tensor.shape)
    shape.push_back(d.size >= 0 ? d.size : sizes.contains(d.name) ? sizes.at(d.name) : 0);
  if (info.initial.empty()) {
    Slot slot = allocate(info, shape);
    std::memset(slot.view.data, 0, slot.view.bytes());
    return slot;
  }
  const TensorView value{
      info.source_dtype(), in_source_order(shape, info.update), {}, const_cast<char*>(info.initial.data())};
  if (value.bytes() != std::ssize(info.initial)) fail("the first value of {} is damaged", quote(info.tensor.name));
  return import(info, value);
}

void State::set(std::string_view name, const TensorView& value) {
  const Lock lock(*this);
  std::vector<TensorInfo> tensors;
  for (const StateInfo& info : signature_.states) tensors.push_back(info.tensor);
  const size_t i = index_of(tensors, name, "state tensor");
  const StateInfo& info = signature_.states[i];
  const std::vector<Dimension> shape = in_source_order(info.tensor.shape, info.update);
  if (value.device.is_gpu()) fail("state {}: its value must be in the CPU's memory", quote(name));
  if (value.dtype != info.source_dtype())
    fail("state {}: expected dtype {}, but got {}", quote(name), str(info.source_dtype()), str(value.dtype));
  if (!fits(shape, value.shape))
    fail("state {}: expected shape {}, but got {}", quote(name), str(shape), str(value.shape));
  slots_[i] = import(info, value);
}

int64_t State::length_now() const {
  for (size_t i = 0; i < slots_.size(); ++i) {
    const Slot& slot = slots_[i];
    if (signature_.states[i].has_length && slot) return slot.view.shape[signature_.states[i].update.stored_axis()];
  }
  return 0;
}

int64_t State::length() const {
  const Lock lock(*this);
  return length_now();
}

void State::truncate(int64_t length) {
  const Lock lock(*this);
  const int64_t now = length_now();
  for (size_t i = 0; i < slots_.size(); ++i) {
    const StateInfo& info = signature_.states[i];
    const Slot& slot = slots_[i];
    const bool changes_nothing = length == now && (now > 0 || !slot);
    if (changes_nothing || info.update.kind == Kind::Kept) continue;
    if (!info.update.grows || info.tensor.shape[0].size >= 0)
      fail("the state cannot be truncated, since each call writes over {}; go back to a fork, or reset it",
           quote(info.tensor.name));
    if (info.has_length && slot && slot.view.shape[0] != now)
      fail("the state cannot be truncated, since {} has {} rows and not {}", quote(info.tensor.name),
           slot.view.shape[0], now);
  }
  if (length < 0 || length > now) fail("a state of length {} cannot be truncated to {}", now, length);
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    if (signature_.states[i].has_length && slot && length != now) slot.view.shape[0] = length;
  }
}

void State::select(std::span<const int64_t> rows) {
  const Lock lock(*this);
  const std::vector<TensorInfo>& inputs = signature_.inputs;
  const std::string batch = inputs.empty() || inputs[0].shape.empty() ? "" : inputs[0].shape[0].name;
  if (batch.empty()) fail("the first input of the model has no batch of a size that varies");
  const auto axis_in = [&](size_t i) {
    const std::vector<Dimension>& shape = signature_.states[i].tensor.shape;
    return static_cast<size_t>(std::ranges::find(shape, batch, &Dimension::name) - shape.begin());
  };

  // All that can fail comes before the first change. Rows of a batch that keeps its size move by way of a small copy.
  std::vector<Slot> targets = slots_;
  int64_t most_bytes = 0;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& target = targets[i];
    if (!target || axis_in(i) == target.view.shape.size()) continue;
    std::vector<int64_t> shape = target.view.shape;
    const int64_t size = std::exchange(shape[axis_in(i)], std::ssize(rows));
    if (target.view.device.is_gpu()) fail("the rows of a state on a GPU cannot be selected");
    for (const int64_t row : rows) {
      if (row < 0 || row >= size) fail("a batch of {} has no row {}", size, row);
    }
    most_bytes = std::max(most_bytes, element_count(std::span(shape).subspan(axis_in(i))) * size_of(target.view.dtype));
    if (!target.block || size != std::ssize(rows)) target = allocate(signature_.states[i], shape);
  }
  const Bytes spare = Bytes::allocate(most_bytes);
  for (size_t i = 0; i < slots_.size(); ++i) {
    const Slot& source = slots_[i];
    const Slot& target = targets[i];
    if (!source || axis_in(i) == source.view.shape.size()) continue;
    const std::span<const int64_t> shape = source.view.shape;
    const int64_t run = element_count(shape.subspan(axis_in(i) + 1)) * size_of(source.view.dtype);
    const int64_t outer = element_count(shape.first(axis_in(i)));
    for (int64_t j = 0; j < outer; ++j) {
      const char* from = static_cast<const char*>(source.view.data) + (j * shape[axis_in(i)] * run);
      char* to = static_cast<char*>(target.view.data) + (j * std::ssize(rows) * run);
      const bool is_same = from == to;
      if (is_same) from = static_cast<const char*>(std::memcpy(spare.data(), from, rows.size() * run));
      for (int64_t row = 0; row < std::ssize(rows); ++row) {
        if (!is_same || rows[row] != row) std::memcpy(to + (row * run), from + (rows[row] * run), run);
      }
    }
  }
  slots_ = std::move(targets);
}

void State::reset() {
  const Lock lock(*this);
  std::ranges::fill(slots_, Slot());
}

Signature with_state_arrays(const Signature& signature) {
  Signature whole{.device = signature.device};
  whole.target = signature.target;
  for (const StateInfo& info : signature.states) {
    whole.inputs.push_back(info.tensor);
    if (info.update.kind != Kind::Kept) whole.outputs.push_back(info.tensor);
  }
  for (const StateInfo& info : signature.states) {
    if (info.update.kind == Kind::Overwritten) whole.outputs.push_back({info.tensor.name, DType::I64, {{2, ""}}});
  }
  whole.inputs.insert(whole.inputs.end(), signature.inputs.begin(), signature.inputs.end());
  whole.outputs.insert(whole.outputs.end(), signature.outputs.begin(), signature.outputs.end());
  return whole;
}

StateCall::StateCall(State& state, std::span<const TensorView> inputs)
    : state_(state), lock_(state), shapes_(state.slots_.size()) {
  const Signature& signature = state.signature_;
  std::vector<State::Slot> fresh;
  if (std::ranges::any_of(state.slots_, std::logical_not())) {
    std::map<std::string, int64_t> sizes;
    for (size_t i = 0; i < inputs.size(); ++i) note_sizes(signature.inputs[i], inputs[i], sizes);
    for (size_t i = 0; i < state.slots_.size(); ++i) {
      if (state.slots_[i]) continue;
      opened_.push_back(i);
      fresh.push_back(State::first_value(signature.states[i], sizes));
    }
  }
  inputs_.reserve(state.slots_.size() + inputs.size());
  for (size_t i = 0, next = 0; i < state.slots_.size(); ++i) {
    const State::Slot& slot = state.slots_[i];
    inputs_.push_back((slot ? slot : fresh[next++]).view);
    updated_ += signature.states[i].update.kind != Kind::Kept;
    if (signature.states[i].update.kind == Kind::Overwritten) ranges_.emplace_back(i, nullptr);
  }
  inputs_.insert(inputs_.end(), inputs.begin(), inputs.end());
  for (size_t i = 0; i < opened_.size(); ++i) state.slots_[opened_[i]] = std::move(fresh[i]);
}

StateCall::~StateCall() {
  for (const auto& [slot, first, rows] : saved_)
    copy_to_view(rows, rows_of(slot, first, rows.shape[state_.signature_.states[slot].update.stored_axis()]));
  for (const size_t slot : opened_) state_.slots_[slot] = {};
}

int64_t StateCall::bytes() const {
  int64_t total = 0;
  for (size_t i = 0; i < state_.slots_.size(); ++i) total += inputs_[i].bytes();
  return total;
}

TensorView StateCall::rows_of(size_t slot, int64_t first, int64_t count) const {
  const int axis = state_.signature_.states[slot].update.stored_axis();
  TensorView rows = state_.slots_[slot].view;
  rows.strides = row_major_strides(rows.shape);
  rows.shape[axis] = count;
  rows.data = static_cast<char*>(rows.data) + (first * rows.strides[axis] * size_of(rows.dtype));
  return rows;
}

/// The code has written the range by now, since it asks for an output just before it first writes to that.
void StateCall::save_rows(size_t slot, Context& context) {
  const int64_t* range = std::ranges::find(ranges_, slot, &std::pair<size_t, const int64_t*>::first)->second;
  if (!range) bug("{} is overwritten before its range is known", quote(state_.signature_.states[slot].tensor.name));
  const int64_t size = inputs_[slot].shape[state_.signature_.states[slot].update.stored_axis()];
  const int64_t first = std::clamp<int64_t>(range[0], 0, size);
  const TensorView rows = rows_of(slot, first, -std::clamp(range[1], -size, -first) - first);
  context.claim(rows.bytes());
  saved_.push_back({slot, first, copy_to_tensor(rows)});
}

std::span<char> StateCall::output(int64_t number, const int64_t* shape, Context& context,
                                  const std::function<std::span<char>()>& allocate) {
  const auto i = static_cast<size_t>(number);
  if (i >= updated_) {
    const std::span<char> memory = allocate();
    ranges_[i - updated_].second = reinterpret_cast<const int64_t*>(memory.data());
    return memory;
  }
  const StateInfo& info = state_.signature_.states[i];
  const std::vector<int64_t>& next = shapes_[i] = {shape, shape + info.tensor.shape.size()};
  if (!fits(info.tensor.shape, next))
    fail("state {}: its next value has the shape {}, which does not fit {}", quote(info.tensor.name),
         str(in_source_order(next, info.update)), str(in_source_order(info.tensor.shape, info.update)));
  if (!info.is_in_place) return allocate();

  if (info.update.kind == Kind::Overwritten) save_rows(i, context);
  State::Slot& slot = state_.slots_[i];
  const int64_t old_bytes = slot.view.bytes();
  const int64_t added = (element_count(next) * size_of(slot.view.dtype)) - old_bytes;
  context.claim(added);
  slot.block->reserve(old_bytes + added);
  slot.view.data = slot.block->data();
  // With no size, the checking mode leaves the old elements alone.
  return {slot.block->data(), 0};
}

void StateCall::commit(std::vector<Tensor>& results) {
  for (size_t i = 0; i < updated_; ++i) {
    State::Slot& slot = state_.slots_[i];
    slot.view.shape = std::move(shapes_[i]);
    if (slot.block) continue;
    slot.bytes = results[i].bytes;
    slot.view.data = slot.bytes.data();
    slot.view.device = results[i].device;
  }
  results.erase(results.begin(), results.begin() + static_cast<ptrdiff_t>(outputs()));
  saved_.clear();
  opened_.clear();
}

}  // namespace treadle
