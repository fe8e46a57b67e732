#pragma once

#include "graph/diagram.h"
#include "graph/graph.h"
#include "ir/printer.h"

namespace treadle {

/// Draws things that read and write tensors, in the order in which they run.
class Dataflow {
 public:
  void add_input(const Buffer& tensor);
  /// The box gets a line for each result, and an arrow from each box that wrote one of `reads`.
  void add(Box box, const std::vector<Buffer>& reads, const std::vector<Buffer>& results);

  std::string svg() const { return to_svg(boxes_); }
  /// As "float32[n, 4]".
  std::string type_of(const Buffer& tensor);

 private:
  std::vector<Box> boxes_;
  std::unordered_map<Buffer, size_t> writers_;
  Printer printer_;
};

/// An SVG picture with a box for each op of the source. A branch or a loop is one box.
std::string picture_of(const Graph& graph);

}  // namespace treadle
