#pragma once

// Boxes and arrows, laid out in layers from top to bottom and written as SVG.

#include <cstdint>
#include <string>
#include <vector>

namespace treadle {

struct Box {
  enum class Kind : uint8_t {
    Port,   ///< An input or an output.
    Heavy,  ///< It has a reduction or loops of its own.
    Light,
  };
  Kind kind = Kind::Light;
  std::string title;
  std::vector<std::string> lines;
  std::string tooltip;
  std::vector<size_t> inputs;  ///< Earlier boxes, each with an arrow to this one.
};

/// Time and size are linear in the boxes and arrows. So an arrow that would pass very many layers becomes a line of
/// text in the box that it points to.
std::string to_svg(std::vector<Box> boxes);

}  // namespace treadle
