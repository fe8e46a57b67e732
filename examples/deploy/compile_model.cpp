// Compiles an ONNX model that maps a float32 vector to one, saves it, loads it again, and runs it.
//
//   compile_model MODEL.onnx MODEL.tdl NUMBER...

#include <iostream>
#include <treadle/treadle.hpp>

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: compile_model MODEL.onnx MODEL.tdl NUMBER...");
  treadle::Model::compile(argv[1]).save(argv[2]);

  // A server would start here, and link only libtreadle_runtime.
  const auto model = treadle::Model::load(argv[2], {.threads = 2, .memory_limit = 1 << 30});
  std::vector<float> numbers;
  for (int i = 3; i < argc; ++i) numbers.push_back(std::stof(argv[i]));
  const std::vector<treadle::Tensor> results = model.run({{numbers.data(), {std::ssize(numbers)}}}, {.timeout = 10});

  std::cout << model.output(0).name << ':';
  for (const float value : results[0].elements<float>()) std::cout << ' ' << value;
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
