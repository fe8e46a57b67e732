#include "ir/parser.h"

#include <algorithm>
#include <charconv>

#include "ir/dot.h"
#include "ir/syntax.h"
#include "ir/verifier.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

class Lexer {
 public:
  enum class Kind : uint8_t { End, Word, String, Number, Symbol };

  explicit Lexer(std::string_view text) : rest_(text) { advance(); }

  Kind kind() const { return kind_; }
  /// Of the token that was taken last.
  int line() const { return taken_line_; }
  bool at(std::string_view text) const { return kind_ != Kind::String && kind_ != Kind::End && token_ == text; }

  std::string take() {
    std::string token = token_;
    advance();
    return token;
  }

  bool accept(std::string_view text) {
    if (!at(text)) return false;
    advance();
    return true;
  }

  void expect(std::string_view text) {
    if (!accept(text)) unexpected(quote(text));
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    fail("expected {}, but found {}", wanted, kind_ == Kind::End ? "the end" : quote(token_));
  }

 private:
  void advance() {
    taken_line_ = line_;
    while (!rest_.empty() && (std::string_view(" \t\r\n#").find(rest_[0]) != std::string_view::npos)) {
      if (rest_[0] == '\n') ++line_;
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
    token_.clear();
    if (rest_.empty()) {
      kind_ = Kind::End;
    } else if (rest_[0] == '"') {
      read_string();
    } else if (syntax::continues_word(rest_[0])) {
      kind_ = syntax::starts_word(rest_[0]) ? Kind::Word : Kind::Number;
      const auto in_exponent = [&] {
        return kind_ == Kind::Number && token_.back() == 'e' && (rest_[0] == '-' || rest_[0] == '+');
      };
      while (!rest_.empty() && (syntax::continues_word(rest_[0]) || in_exponent())) token_ += next();
    } else {
      kind_ = Kind::Symbol;
      const std::string_view pair = rest_.substr(0, 2);
      token_ += next();
      if (pair == "==" || pair == "!=" || pair == "<=" || pair == "<<" || pair == ">>") token_ += next();
    }
  }

  char next() {
    if (rest_.empty()) fail("a string is not closed");
    const char c = rest_[0];
    rest_.remove_prefix(1);
    return c;
  }

  void read_string() {
    kind_ = Kind::String;
    next();
    for (char c = next(); c != '"'; c = next()) {
      if (c == '\\') {
        c = next();
        if (c == 'x') {
          const char digits[] = {next(), next()};
          std::from_chars(digits, digits + 2, c, 16);
        }
      }
      token_ += c;
    }
  }

  std::string_view rest_;
  std::string token_;
  Kind kind_ = Kind::End;
  int line_ = 1;
  int taken_line_ = 1;
};

class Parser {
 public:
  Parser(std::string_view text, const Exprs& variables) : in_(text), variables_(variables) {}

  template <class Result>
  Result whole(Result (Parser::*rule)()) {
    try {
      Result result = (this->*rule)();
      if (in_.kind() != Lexer::Kind::End) in_.unexpected("the end");
      return result;
    } catch (const Error& error) {
      fail("line {}: {}", in_.line(), error.what());
    }
  }

  Kernel kernel() {
    Kernel kernel;
    in_.expect("kernel");
    kernel.name = name();
    list("(", ")", [&] { parameter(kernel); });
    if (in_.accept("attrs")) {
      list("(", ")", [&] {
        const std::string key = name();
        in_.expect(":");
        kernel.attributes[key] = name();
      });
    }
    kernel.body = braces();
    return kernel;
  }

  Expr expr() { return infix(1); }

 private:
  /// Counts the nesting of the text, which the stack has to follow.
  struct Nesting {
    int& depth;
    explicit Nesting(int& counter) : depth(counter) {
      if (++depth > 500) fail("the text is nested too deeply");
    }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth; }
  };

  template <class Item>
  void list(std::string_view open, std::string_view close, Item item) {
    in_.expect(open);
    for (bool first = true; !in_.accept(close); first = false) {
      if (!first) in_.expect(",");
      item();
    }
  }

  Exprs exprs(std::string_view open = "(", std::string_view close = ")") {
    Exprs items;
    list(open, close, [&] { items.push_back(expr()); });
    return items;
  }

  Exprs operands(size_t count) {
    Exprs args = exprs();
    if (args.size() != count) fail("expected {} operands, but found {}", count, args.size());
    return args;
  }

  std::string name() {
    if (in_.kind() != Lexer::Kind::Word && in_.kind() != Lexer::Kind::String) in_.unexpected("a name");
    return in_.take();
  }

  static DType dtype_named(const std::string& word) {
    if (const auto dtype = parse_dtype(word)) return *dtype;
    fail("unknown dtype {}", quote(word));
  }

  /// The position in `words` of the next token, which is consumed; or 0.
  template <size_t N>
  uint8_t optional_word(const std::string_view (&words)[N]) {
    for (size_t i = 1; i < N; ++i) {
      if (in_.accept(words[i])) return i;
    }
    return 0;
  }

  void parameter(Kernel& kernel) {
    const std::string id = name();
    in_.expect(":");
    const std::string type = name();
    if (in_.at("[")) {
      kernel.buffers.push_back(buffer_rest(id, dtype_named(type)));
      return;
    }
    const auto* sort = std::ranges::find(syntax::kSorts, type);
    kernel.scalars.push_back(sort == std::end(syntax::kSorts)
                                 ? variable(id, dtype_named(type), Sort::Data)
                                 : variable(id, DType::I64, static_cast<Sort>(sort - syntax::kSorts)));
    variables_.push_back(kernel.scalars.back());
  }

  Buffer buffer_rest(const std::string& id, DType dtype) {
    const Exprs shape = exprs("[", "]");
    for (const Expr& size : shape) {
      if (size->dtype != DType::I64 || size->lanes != 1) fail("each dimension of {} must be one int64", quote(id));
    }
    return buffers_.emplace_back(in_.accept("strides") ? make_strided_buffer(id, dtype, shape, operands(shape.size()))
                                                       : make_buffer(id, dtype, shape));
  }

  Buffer buffer_declaration() {
    const std::string id = name();
    in_.expect(":");
    return buffer_rest(id, dtype_named(name()));
  }

  Stmt braces() {
    const Nesting nesting(depth_);
    const size_t variables = variables_.size();
    const size_t buffers = buffers_.size();
    Stmts stmts;
    for (in_.expect("{"); !in_.accept("}");) stmts.push_back(stmt());
    variables_.resize(variables);
    buffers_.resize(buffers);
    return block(stmts);
  }

  Stmt loop() {
    Loop loop{variable(name()), {}};
    in_.expect("in");
    in_.expect("range");
    loop.extent = operands(1)[0];
    loop.mark = static_cast<LoopMark>(optional_word(syntax::kMarks));
    loop.kind = static_cast<LoopKind>(optional_word(syntax::kLoopKinds));
    const Expr grain = in_.accept("grain") ? operands(1)[0] : Expr();
    variables_.push_back(loop.var);
    const Stmt body = braces();
    variables_.pop_back();
    return for_loop(loop, body, grain);
  }

  Stmt stmt() {
    if (in_.at("{")) return braces();
    if (in_.accept("for")) return loop();
    if (in_.accept("alloc")) return alloc(buffer_declaration());
    if (in_.accept("eval")) return evaluation(expr());
    if (in_.accept("while")) {
      const Expr condition = expr();
      return while_loop(condition, braces());
    }
    if (in_.accept("if")) {
      const Expr condition = expr();
      const Stmt then = braces();
      return if_then(condition, then, in_.accept("else") ? braces() : Stmt());
    }
    if (in_.accept("let")) {
      const std::string id = name();
      in_.expect("=");
      const Expr value = expr();
      return let(variables_.emplace_back(variable_for(id, value)), value);
    }
    if (in_.accept("view")) {
      const Buffer buffer = buffer_declaration();
      in_.expect("at");
      return view(buffer, expr());
    }
    if (in_.accept("atomic")) return atomic_update();
    const bool invokes = in_.accept("invoke");
    const std::string id = name();
    if (invokes) return invoke(id, exprs());
    const Expr target = element(id);
    in_.expect("=");
    const Expr value = expr();
    if (!in_.accept("when")) return store(target->buffer, target->args, value);
    return make_stmt(
        {.kind = StmtKind::MaskedStore, .buffer = target->buffer, .args = {value, only_index(target), expr()}});
  }

  Stmt atomic_update() {
    for (const Op op : {Op::Add, Op::Min, Op::Max}) {
      if (!in_.accept(syntax::text_of(op))) continue;
      const Expr target = element(name());
      in_.expect("=");
      return atomic(op, target->buffer, target->args, expr());
    }
    fail("an atomic operation is +, min or max");
  }

  static Expr only_index(const Expr& target) {
    if (target->op != Op::Load || target->args.size() != 1) fail("a masked access needs a buffer with one index");
    return target[0];
  }

  Expr element(const std::string& id) {
    const auto found = std::find_if(buffers_.rbegin(), buffers_.rend(), [&](const Buffer& b) { return b->name == id; });
    if (found == buffers_.rend()) fail("unknown buffer {}", quote(id));
    return load(*found, exprs("[", "]"));
  }

  static Expr operation(Op op, Exprs args) {
    verify_operands(op, args);
    return apply(op, std::move(args));
  }

  Expr infix(int least_precedence) {
    const Nesting nesting(depth_);
    Expr left = primary();
    while (true) {
      const auto* info = std::ranges::find_if(syntax::kOperators, [&](const syntax::Operator& o) {
        return o.precedence >= least_precedence && in_.at(o.text);
      });
      if (info == std::end(syntax::kOperators)) return left;
      in_.take();
      left = operation(info->op, {left, infix(info->precedence + 1)});
    }
  }

  /// With no dtype given, "1" is an int64 and "1f" a float32.
  Expr literal(std::optional<DType> dtype) {
    std::string digits = in_.accept("-") ? "-" : "";
    digits += in_.take();
    if (!dtype) dtype = digits.ends_with('f') ? DType::F32 : DType::I64;
    if (digits.ends_with('f') && !digits.ends_with("inf")) digits.pop_back();
    Scalar value;
    const char* end = digits.data() + digits.size();
    const auto result =
        is_float(*dtype) ? std::from_chars(digits.data(), end, value.f) : std::from_chars(digits.data(), end, value.i);
    if (result.ec != std::errc() || result.ptr != end) fail("{} is not a valid {}", quote(digits), str(*dtype));
    return {*dtype, value};
  }

  /// The arguments of check and call: a string, then expressions.
  std::pair<std::string, Exprs> text_and_operands() {
    in_.expect("(");
    std::pair<std::string, Exprs> result = {name(), {}};
    while (in_.accept(",")) result.second.push_back(expr());
    in_.expect(")");
    return result;
  }

  static Expr converted(DType dtype, const Expr& e) {
    // Such a cast is spelled out, with several copies of its operand.
    constexpr uint32_t kLargestOperand = 1000;
    if ((is_tiny(dtype) || is_tiny(e->dtype)) && e->size > kLargestOperand)
      fail("the operand of a cast from {} to {} is too large; name it with let", str(e->dtype), str(dtype));
    if (dtype == DType::Pointer || e->dtype == DType::Pointer) fail("a pointer can only be bitcast");
    return cast(dtype, e);
  }

  Expr templated(const std::string& id) {
    in_.expect("<");
    if (id == "ramp" || id == "broadcast") {
      const auto lanes = static_cast<int>(std::clamp<int64_t>(literal(DType::I64)->value.i, 1, 1024));
      in_.expect(">");
      const Exprs args = operands(id == "ramp" ? 2 : 1);
      return id == "ramp" ? ramp(args[0], args[1], lanes) : broadcast(args[0], lanes);
    }
    const DType dtype = dtype_named(name());
    in_.expect(">");
    if (id == "bitcast") return bitcast(dtype, operands(1)[0]);
    if (id == "cast") return converted(dtype, operands(1)[0]);
    const auto [service, args] = text_and_operands();
    return call(service.c_str(), dtype, args);
  }

  Expr function(const std::string& id) {
    if (const auto dtype = parse_dtype(id)) {
      in_.expect("(");
      Expr value = literal(dtype);
      in_.expect(")");
      return value;
    }
    if (id == "check") {
      const auto [message, args] = text_and_operands();
      if (args.size() < 2) fail("check takes a message, a condition and a value");
      return checked(args[0], args[1], message, {args.begin() + 2, args.end()});
    }
    if (const MatrixInstruction* instruction = find_instruction(id)) {
      const Exprs args = operands(3);
      if (!std::ranges::all_of(args, [&](const Expr& arg) { return arg->lanes == args[0]->lanes; }))
        fail("the operands of {} differ in their lanes", id);
      return dot(*instruction, args[0], args[1], args[2]);
    }
    if (id == "address" || id == "masked") {
      const Exprs args = operands(id == "masked" ? 2 : 1);
      if (args[0]->op != Op::Load) fail("{} takes an element of a buffer", id);
      return id == "masked" ? masked_load(args[0]->buffer, only_index(args[0]), args[1])
                            : address(args[0]->buffer, args[0]->args);
    }
    const auto* info = std::ranges::find(syntax::kOperators, id, &syntax::Operator::text);
    if (info == std::end(syntax::kOperators)) fail("unknown function {}", quote(id));
    if (info->op < Op::Shuffle || info->op > Op::Compress) return operation(info->op, operands(info->arity));
    Exprs args = info->arity > 0 ? operands(info->arity) : exprs();
    if (info->arity == 0 && args.size() < 3) fail("shuffle takes two vectors, and the lanes to pick");
    return apply(info->op, std::move(args));
  }

  Expr primary() {
    if (in_.at("(")) return operands(1)[0];
    if (in_.at("-") || in_.kind() == Lexer::Kind::Number) return literal(std::nullopt);
    if (in_.at("true") || in_.at("false")) return in_.take() == "true";
    const std::string id = name();
    if (in_.at("[")) return element(id);
    if (in_.at("(")) return function(id);
    const auto found =
        std::find_if(variables_.rbegin(), variables_.rend(), [&](const Expr& v) { return v->text == id; });
    if (found != variables_.rend()) return *found;
    if (id == "cast" || id == "bitcast" || id == "call" || id == "ramp" || id == "broadcast") return templated(id);
    fail("unknown variable {}", quote(id));
  }

  Lexer in_;
  Exprs variables_;
  std::vector<Buffer> buffers_;
  int depth_ = 0;
};

}  // namespace

Kernel parse_kernel(std::string_view text) {
  Kernel kernel = Parser(text, {}).whole(&Parser::kernel);
  verify(kernel);
  return kernel;
}

Expr parse_expr(std::string_view text, const Exprs& variables) { return Parser(text, variables).whole(&Parser::expr); }

}  // namespace treadle
