#include "graph/print.h"

#include "plan/plan.h"

namespace treadle {
namespace {

class ProgramPrinter {
 public:
  std::string print(const Program& program, int depth) {
    const std::string indent(depth, ' ');
    const ControlFlowText<Program> parts{
        .operand = [&](const Value& value) { return printer_.name(value.buffer); },
        .carried = [&](const Program& body) { return names(body.inputs); },
        .body = [&](const Program& body) { return "{\n" + print(body, depth + 2) + indent + "}"; }};

    std::string text;
    for (const Step& step : program.steps) {
      ControlFlowText<Program> own = parts;
      own.results = [&] { return names(step.results); };
      const auto control = print_control_flow(step.definition, printer_, own);
      text += indent + (control ? *control : print_kernel(step, program, depth)) + "\n";
    }
    return text + indent + "return " + names(program.outputs) + "\n";
  }

 private:
  std::string names(const std::vector<Buffer>& buffers) {
    return join(buffers, [&](const Buffer& buffer) { return printer_.name(buffer); });
  }

  std::string print_kernel(const Step& step, const Program& program, int depth) {
    const std::string indent(depth, ' ');
    const KernelStep& kernel = *step.kernel();
    std::string text = fmt::format("group {} {{  # {}\n", kernel.staged.name, join(kernel.sources, quote));
    for (const Buffer& result : step.results) {
      const Buffer owner = program.region_of(result).owner;
      text += indent + "  result " + printer_.declare(result);
      text += (owner == result ? "" : " in " + printer_.name(owner)) + "\n";
    }
    for (const StagedKernel& layer : kernel.layers()) {
      if (!kernel.chain.empty()) text += indent + "  # For each band of rows:\n";
      for (const Stage& stage : layer.stages) text += printer_.print(nest(stage), depth + 2);
    }
    return text + indent + "}";
  }

  Printer printer_;
};

}  // namespace

std::string str(const Program& program) { return ProgramPrinter().print(program, 0); }

}  // namespace treadle
