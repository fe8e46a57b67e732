#include "plan/weights.h"

#include <algorithm>

#include "ir/printer.h"
#include "support/bytes.h"

namespace treadle {

int64_t Weights::add(Entry entry, int64_t bytes) {
  const auto [known, is_new] =
      offsets_.try_emplace({entry.kernel ? fingerprint(*entry.kernel) : "", entry.operands}, size_);
  if (is_new) {
    entry.offset = size_;
    entries_.push_back(std::move(entry));
    size_ += round_up(bytes, kAlignment);
  }
  return known->second;
}

int64_t Weights::add(const Constant& constant) { return add({.operands = {constant}}, constant->bytes.size()); }

int64_t Weights::add(const Preparation& preparation, const std::vector<Operand>& operands) {
  const Buffer& result = preparation.result;
  return add({.kernel = preparation.kernel, .operands = operands},
             product(result->shape)->value.i * size_of(result->dtype));
}

std::vector<int64_t> Weights::piece_starts() const {
  // To share a smaller entry would save little more than its place in the list of pieces costs.
  constexpr int64_t kLarge = 32 << 10;
  std::vector<int64_t> starts = {0};
  for (size_t i = 0; i < entries_.size(); ++i) {
    const int64_t end = i + 1 < entries_.size() ? entries_[i + 1].offset : size_;
    if (end - entries_[i].offset < kLarge) continue;
    if (entries_[i].offset > starts.back()) starts.push_back(entries_[i].offset);
    if (end < size_) starts.push_back(end);
  }
  return starts;
}

void Weights::fill(char* destination, const Evaluator& evaluate) const {
  std::vector<Job> jobs;
  for (const Entry& entry : entries_) {
    if (!entry.kernel) {
      std::ranges::copy(std::get<Constant>(entry.operands[0])->bytes.view(), destination + entry.offset);
      continue;
    }
    Job& job = jobs.emplace_back(Job{*entry.kernel, {}});
    for (const Operand& operand : entry.operands) {
      if (const auto* constant = std::get_if<Constant>(&operand)) {
        job.memory.push_back(*constant ? (*constant)->bytes.data() : destination + entry.offset);
      } else {
        job.memory.push_back(destination + std::get<int64_t>(operand));
      }
    }
  }
  evaluate(jobs);
}

}  // namespace treadle
