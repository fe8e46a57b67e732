// The layout is Sugiyama's. Each box gets a layer, and an arrow gets a waypoint in each layer that it passes. Sweeps
// up and down then move everything in a layer toward its neighbours in the layer before.

#include "graph/diagram.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <ranges>

namespace treadle {
namespace {

constexpr size_t kLongestArrow = 48;  // In layers.
constexpr size_t kLongestLine = 44;   // In characters.
constexpr size_t kMostLines = 6;
constexpr int kSweeps = 8;
/// Each box is drawn a little toward the middle, or a deep model would drift sideways with each of its blocks.
constexpr double kCentring = 0.9;
// In pixels, for a monospaced font of 12.
constexpr double kCharacter = 7.3;
constexpr double kLine = 15;
constexpr double kPadding = 7;
constexpr double kGap = 14;
constexpr double kLayerGap = 26;

bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

/// A name in a model may hold any bytes. XML takes only UTF-8, so the others become U+FFFD.
std::string as_utf8(const std::string& text) {
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace)).get<std::string>();
}

/// The end of a long name tells more than its start.
std::string shortened(const std::string& given) {
  std::string text = as_utf8(given);
  size_t characters = 0;
  for (size_t at = text.size(); at-- > 1;) {
    if (starts_character(text[at]) && ++characters == kLongestLine) return "…" + text.substr(at);
  }
  return text;
}

std::string escaped(const std::string& given) {
  std::string text;
  for (const char c : as_utf8(given)) {
    if (c == '<' || c == '>' || c == '&') {
      text += fmt::format("&#{};", static_cast<int>(c));
    } else {
      text += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
    // Nor are U+FFFE and U+FFFF characters of XML.
    if (text.ends_with("\xEF\xBF\xBE") || text.ends_with("\xEF\xBF\xBF")) text.back() = '\xBD';
  }
  return text;
}

/// A box, or a waypoint of the arrows from one.
struct Vertex {
  size_t layer = 0;
  double width = 0;
  double height = 0;
  double x = 0;  ///< Of its middle.
  std::vector<size_t> above;
  std::vector<size_t> below;
};

class Layout {
 public:
  explicit Layout(std::vector<Box> boxes) : boxes_(std::move(boxes)), vertices_(boxes_.size()) {
    assign_layers();
    add_arrows();
    for (size_t i = 0; i < boxes_.size(); ++i) measure(boxes_[i], vertices_[i]);
    for (size_t i = 0; i < vertices_.size(); ++i) {
      layers_.resize(std::max(layers_.size(), vertices_[i].layer + 1));
      layers_[vertices_[i].layer].push_back(i);
    }
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      for (auto& layer : layers_ | std::views::reverse) place(layer, &Vertex::below);
      for (auto& layer : layers_) place(layer, &Vertex::above);
    }
  }

  std::string svg() const {
    std::vector<double> tops = {kGap};
    for (const auto& layer : layers_) {
      double height = 0;
      for (const size_t i : layer) height = std::max(height, vertices_[i].height);
      tops.push_back(tops.back() + height + kLayerGap);
    }
    double left = 0;
    double right = 0;
    for (const Vertex& vertex : vertices_) {
      left = std::min(left, vertex.x - (vertex.width / 2) - kGap);
      right = std::max(right, vertex.x + (vertex.width / 2) + kGap);
    }
    std::string text = fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{1:.0f}" height="{2:.0f}" viewBox="{0:.0f} 0 {1:.0f} {2:.0f}" )"
        R"(font-family="monospace" font-size="12" text-anchor="middle">)"
        "\n"
        R"(<rect x="{0:.0f}" width="{1:.0f}" height="{2:.0f}" fill="white"/>)"
        "\n",
        left, right - left, tops.back());
    for (const Vertex& from : vertices_) {
      for (const size_t to : from.below) text += arrow(from, to, tops);
    }
    for (size_t i = 0; i < boxes_.size(); ++i) text += drawn(boxes_[i], vertices_[i], tops[vertices_[i].layer]);
    return text + "</svg>\n";
  }

 private:
  /// A box lies below all its inputs. Then each moves down to just above its first reader, which keeps arrows short.
  void assign_layers() {
    for (size_t i = 0; i < boxes_.size(); ++i) {
      for (const size_t input : boxes_[i].inputs)
        vertices_[i].layer = std::max(vertices_[i].layer, vertices_[input].layer + 1);
    }
    constexpr size_t kUnread = std::numeric_limits<size_t>::max();
    std::vector<size_t> lowest(boxes_.size(), kUnread);
    for (size_t i = boxes_.size(); i-- > 0;) {
      if (lowest[i] != kUnread) vertices_[i].layer = lowest[i];
      for (const size_t input : boxes_[i].inputs) lowest[input] = std::min(lowest[input], vertices_[i].layer - 1);
    }
  }

  /// The arrows from one box share their waypoints.
  void add_arrows() {
    const auto connect = [&](size_t from, size_t to) {
      vertices_[from].below.push_back(to);
      vertices_[to].above.push_back(from);
    };
    std::vector<std::vector<size_t>> routes(boxes_.size());
    for (size_t i = 0; i < boxes_.size(); ++i) {
      routes[i] = {i};
      for (const size_t input : boxes_[i].inputs) {
        const size_t length = vertices_[i].layer - vertices_[input].layer;
        if (length > kLongestArrow) {
          boxes_[i].lines.push_back("← " +
                                    (boxes_[input].tooltip.empty() ? boxes_[input].title : boxes_[input].tooltip));
          continue;
        }
        std::vector<size_t>& route = routes[input];
        while (route.size() < length) {
          vertices_.push_back({.layer = vertices_[input].layer + route.size()});
          connect(route.back(), vertices_.size() - 1);
          route.push_back(vertices_.size() - 1);
        }
        connect(route[length - 1], i);
      }
    }
  }

  static void measure(Box& box, Vertex& vertex) {
    if (box.lines.size() > kMostLines) {
      box.lines[kMostLines - 1] = fmt::format("and {} more", box.lines.size() - kMostLines + 1);
      box.lines.resize(kMostLines);
    }
    const auto fit = [&](std::string& line) {
      line = shortened(line);
      const auto characters = static_cast<double>(std::ranges::count_if(line, starts_character));
      vertex.width = std::max(vertex.width, (characters * kCharacter) + (2 * kPadding));
      vertex.height += kLine;
    };
    vertex.height = kPadding;
    fit(box.title);
    std::ranges::for_each(box.lines, fit);
  }

  /// Orders a layer by where each vertex's neighbours are, and puts it as near to there as the others allow. That is
  /// an isotonic regression: vertices that would overlap form a run, which lies at the mean of their wishes.
  void place(std::vector<size_t>& layer, std::vector<size_t> Vertex::* neighbours) {
    for (const size_t i : layer) {
      const std::vector<size_t>& others = vertices_[i].*neighbours;
      if (others.empty()) continue;
      // Following boxes and not waypoints keeps the main path straight.
      const bool has_box = std::ranges::any_of(others, [&](size_t other) { return other < boxes_.size(); });
      double sum = 0;
      double count = 0;
      for (const size_t other : others) {
        if (has_box && other >= boxes_.size()) continue;
        sum += vertices_[other].x;
        ++count;
      }
      vertices_[i].x = sum / count * (i < boxes_.size() ? kCentring : 1);
    }
    std::ranges::stable_sort(layer, {}, [&](size_t i) { return vertices_[i].x; });

    struct Run {
      double weighted_shifts;
      double weight;
      size_t end;
      double shift() const { return weighted_shifts / weight; }
    };
    std::vector<Run> runs;
    std::vector<double> packed;  // Where each would lie if the whole layer were one run from 0.
    double edge = 0;
    for (const size_t i : layer) {
      const Vertex& vertex = vertices_[i];
      packed.push_back(edge + (vertex.width / 2));
      edge += vertex.width + kGap;
      // An arrow gives way to a box.
      const double weight = i < boxes_.size() ? 1 : 1e-3;
      Run run{(vertex.x - packed.back()) * weight, weight, packed.size()};
      for (; !runs.empty() && runs.back().shift() > run.shift(); runs.pop_back())
        run = {run.weighted_shifts + runs.back().weighted_shifts, run.weight + runs.back().weight, run.end};
      runs.push_back(run);
    }
    size_t at = 0;
    for (const Run& run : runs) {
      for (; at < run.end; ++at) vertices_[layer[at]].x = packed[at] + run.shift();
    }
  }

  /// Straight down to the end of its own layer, and then a curve through the gap.
  std::string arrow(const Vertex& from, size_t to, const std::vector<double>& tops) const {
    const Vertex& target = vertices_[to];
    const double start = tops[from.layer] + from.height;
    const double end = tops[target.layer];
    const double x = std::clamp(from.x, target.x - (target.width / 3), target.x + (target.width / 3));
    const double origin = std::clamp(x, from.x - (from.width / 3), from.x + (from.width / 3));
    const char* head = to < boxes_.size() ? "m-3 -6l3 6l3 -6" : "";
    return fmt::format(R"(<path d="M{0:.0f} {1:.0f}V{2:.0f}C{0:.0f} {3:.0f} {4:.0f} {3:.0f} {4:.0f} {5:.0f}{6}" )"
                       R"(fill="none" stroke="#64748b"/>)"
                       "\n",
                       origin, start, end - kLayerGap, end - (kLayerGap / 2), x, end, head);
  }

  static std::string drawn(const Box& box, const Vertex& at, double top) {
    constexpr const char* kFills[] = {"#e2e8f0", "#fed7aa", "#f8fafc"};
    std::string text = fmt::format(
        R"(<g><title>{}</title><rect x="{:.0f}" y="{:.0f}" width="{:.0f}" height="{:.0f}" rx="{}" fill="{}" )"
        R"(stroke="#64748b"/>)",
        escaped(box.tooltip), at.x - (at.width / 2), top, at.width, at.height, box.kind == Box::Kind::Port ? 12 : 3,
        kFills[static_cast<int>(box.kind)]);
    const auto add_line = [&](const std::string& line, const char* style) {
      top += kLine;
      text += fmt::format(R"(<text x="{:.0f}" y="{:.0f}" {}>{}</text>)", at.x, top, style, escaped(line));
    };
    add_line(box.title, R"(font-weight="bold")");
    for (const std::string& line : box.lines) add_line(line, R"(fill="#475569")");
    return text + "</g>\n";
  }

  std::vector<Box> boxes_;
  std::vector<Vertex> vertices_;  ///< The boxes, and then the waypoints.
  std::vector<std::vector<size_t>> layers_;
};

}  // namespace

std::string to_svg(std::vector<Box> boxes) { return Layout(std::move(boxes)).svg(); }

}  // namespace treadle
