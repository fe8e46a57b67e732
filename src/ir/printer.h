#pragma once

#include <map>
#include <set>

#include "ir/stmt.h"

namespace treadle {

/// Prints loop IR as text that `parse_kernel` reads back. Different variables of one name get different suffixes.
class Printer {
 public:
  /// An anonymous printer numbers every name, so kernels that differ only in names print the same.
  explicit Printer(bool anonymous = false) : anonymous_(anonymous) {}

  std::string print(const Expr& e) { return print(e, 0); }
  /// Separated by commas.
  std::string print(const Exprs& exprs);
  std::string print(const Stmt& s, int indent = 0);
  std::string print(const Kernel& kernel);
  std::string name(const Buffer& buffer) { return name(buffer->serial, buffer->name); }
  /// As "x: float32[n, 4]", with the strides unless they are row-major.
  std::string declare(const Buffer& buffer);

 private:
  std::string name(uint64_t serial, const std::string& wanted);
  std::string print(const Expr& e, int outer_precedence);
  std::string print_operation(const Expr& e, int outer_precedence);
  std::string print_line(const Stmt& s, int indent);
  std::string braces(const Stmt& body, int indent);

  bool anonymous_;
  std::map<uint64_t, std::string> names_;
  std::set<std::string> taken_;
};

std::string str(const Expr& e);
/// As a shape: "(n, 4)".
std::string str(const Exprs& exprs);
std::string str(const Stmt& s);
std::string str(const Kernel& kernel);
std::string str(const Attributes& attributes);

/// Equal for kernels that do the same thing in the same way.
std::string fingerprint(const Kernel& kernel);

}  // namespace treadle
