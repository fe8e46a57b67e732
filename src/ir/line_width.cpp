#include "ir/line_width.h"

#include <algorithm>
#include <vector>

#include "ir/syntax.h"

namespace treadle {
namespace {

/// Where a character stands. A bracket counts as outside itself.
struct Nesting {
  int depth = 0;
  bool is_quoted = false;
};

std::vector<Nesting> nesting_of(std::string_view text) {
  std::vector<Nesting> result;
  Nesting now;
  bool is_escaped = false;
  for (const char c : text) {
    if (!now.is_quoted && (c == ')' || c == ']')) --now.depth;
    result.push_back(now);
    if (!now.is_quoted && (c == '(' || c == '[')) ++now.depth;
    if (c == '"' && !is_escaped) now.is_quoted = !now.is_quoted;
    is_escaped = c == '\\' && !is_escaped;
  }
  return result;
}

/// A place where a new line may start. The lower its cost, the less it tears apart.
struct Break {
  size_t position;
  int cost;
};

bool starts_clause(std::string_view word) {
  return word == "at" || word == "when" || word.starts_with("grain(") || word.starts_with("attrs(");
}

/// After a comma, before an infix operator or a clause, after "=", and as a last resort after an opening bracket.
std::vector<Break> breaks_in(std::string_view line) {
  constexpr int kPerBracket = 8;  // Above every operator's precedence.
  constexpr int kAfterBracket = 1000;
  const std::vector<Nesting> nesting = nesting_of(line);
  std::vector<Break> breaks;
  for (size_t i = 2; i < line.size(); ++i) {
    if (nesting[i - 1].is_quoted) continue;
    const int cost = nesting[i - 1].depth * kPerBracket;
    if (line[i - 1] == '(' || line[i - 1] == '[') breaks.push_back({i, cost + kAfterBracket});
    if (line[i - 1] != ' ') continue;
    const std::string_view word = line.substr(i, line.find(' ', i) - i);
    const auto* const op = std::ranges::find(syntax::kOperators, word, &syntax::Operator::text);
    if (op != std::end(syntax::kOperators) && op->precedence > 0) {
      breaks.push_back({i, cost + op->precedence});
    } else if (line[i - 2] == ',' || line.substr(0, i).ends_with(" = ") || starts_clause(word)) {
      breaks.push_back({i, cost});
    }
  }
  return breaks;
}

void append_wrapped(std::string_view line, size_t width, std::string& out) {
  const size_t hanging = line.find_first_not_of(' ') + 4;
  const std::vector<Break> breaks = line.size() > width ? breaks_in(line) : std::vector<Break>();
  size_t start = 0;
  size_t indent = 0;
  for (auto next = breaks.begin(); next != breaks.end() && indent + line.size() - start > width;) {
    const auto column = [&](const Break& b) { return indent + b.position - start; };
    // A break in the left part would waste a line, so any later one is better.
    auto best = next;
    for (; next != breaks.end() && column(*next) <= width; ++next) {
      if (column(*best) < hanging + width / 5 || next->cost <= best->cost) best = next;
    }
    const std::string_view part = line.substr(start, best->position - start);
    out.append(indent, ' ').append(part.substr(0, part.find_last_not_of(' ') + 1)).push_back('\n');
    start = best->position;
    indent = hanging;
    next = best + 1;
  }
  out.append(indent, ' ').append(line.substr(start)).push_back('\n');
}

}  // namespace

std::string wrap_code(std::string_view text, size_t width) {
  std::string out;
  for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find('\n', start), text.size());
    append_wrapped(text.substr(start, end - start), width, out);
  }
  return out;
}

std::string shorten_code(std::string_view text, size_t width) {
  const std::vector<Nesting> nesting = nesting_of(text);
  std::string result(text);
  // Each level that is kept takes two brackets.
  for (auto kept = static_cast<int>(width / 2); kept >= 0 && result.size() > width; --kept) {
    result.clear();
    for (size_t i = 0; i < text.size(); ++i) {
      if (nesting[i].depth <= kept) {
        result += text[i];
      } else if (nesting[i - 1].depth <= kept) {
        result += "...";
      }
    }
  }
  if (result.size() <= width) return result;
  return result.substr(0, result.rfind(' ', width - 4)) + " ...";
}

}  // namespace treadle
