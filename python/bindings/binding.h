// How a C++ function becomes a function of turnout._native: `def`, and the parameter types that it converts.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "tensors.h"

namespace turnout::python {

/// Each file has one at namespace scope, so that no list names the files. They run in any order.
struct Registration {
  explicit Registration(void (*bind)(nb::module_&)) noexcept;
};

/// Calls this function of turnout._arguments, which converts a value of an unusual type or raises.
template <class... Values>
nb::object checked_in_python(const char* function, const char* name, Values... values) {
  return nb::module_::import_("turnout._arguments").attr(function)(name, values...);
}

/// A parameter's Python annotation, and its conversion, whose errors name it. This case serves the classes of
/// the module, which only Turnout's own Python passes: `def`'s caller annotates those.
template <class T>
struct Parameter {
  static std::string annotation() { return ""; }
  static T from(const char* /*name*/, nb::handle given) { return nb::cast<T>(given); }
};

template <>
struct Parameter<nb::handle> {
  static std::string annotation() { return "object"; }
  static nb::handle from(const char* /*name*/, nb::handle given) { return given; }
};

template <class T>
struct Parameter<std::optional<T>> {
  static std::string annotation() { return Parameter<T>::annotation() + " | None"; }
  static std::optional<T> from(const char* name, nb::handle given) {
    return given.is_none() ? std::optional<T>() : Parameter<T>::from(name, given);
  }
};

template <class T>
requires std::is_base_of_v<Tensor, T>
struct Parameter<T> {
  static std::string annotation() { return "torch.Tensor"; }
  static T from(const char* name, nb::handle given) { return {tensor_of(name, given, T::layout)}; }
};

template <class T>
requires std::is_arithmetic_v<T>
struct Parameter<T> {
  static constexpr bool is_bool = std::is_same_v<T, bool>;
  static constexpr bool is_int = std::is_same_v<T, int>;

  static std::string annotation() { return is_bool ? "bool" : is_int ? "int" : "float"; }
  static T from(const char* name, nb::handle given) {
    // Through double: nanobind's exact cast refuses a value that float would round.
    using Wide = std::conditional_t<is_bool || is_int, T, double>;
    if (Wide value{}; nb::try_cast(given, value, /*convert=*/false)) return static_cast<T>(value);
    const char* check = is_bool ? "flag" : is_int ? "integer" : "real";
    return static_cast<T>(nb::cast<Wide>(checked_in_python(check, name, given)));
  }
};

/// A `kernel=` argument. None becomes the empty string.
template <>
struct Parameter<std::string> {
  static std::string annotation() { return "str | None"; }
  static std::string from(const char* name, nb::handle given) {
    if (given.is_none()) return "";
    if (std::string text; nb::try_cast(given, text)) return text;
    return nb::cast<std::string>(checked_in_python("string", name, given));
  }
};

/// The name of a member of an `nb::enum_`.
template <class T>
requires(std::is_enum_v<T> && !std::is_same_v<T, DType>) struct Parameter<T> {
  static std::string annotation() { return "str"; }
  static T from(const char* name, nb::handle given) {
    // Fetched once and never released, since `__members__` is slow. It runs Python code, so as an initialiser
    // it could lose the GIL while it held the static's lock, and deadlock.
    static PyObject* members = nullptr;
    if (members == nullptr) {
      nb::dict fetched;
      fetched.update(nb::type<T>().attr("__members__"));
      members = fetched.release().ptr();
    }
    const nb::handle member = nb::isinstance<nb::str>(given) ? PyDict_GetItem(members, given.ptr()) : nullptr;
    return nb::cast<T>(member ? member : checked_in_python("choice", name, given, nb::type<T>()));
  }
};

/// The two items of a tuple or list, converted under these names.
template <class First, class Second>
std::pair<First, Second> pair_of(const char* name, nb::handle given, const char* meaning,
                                 const char* first_name, const char* second_name) {
  const bool is_pair = nb::isinstance<nb::tuple>(given) && nb::len(given) == 2;
  const nb::object items =
      is_pair ? nb::borrow(given) : checked_in_python("tensor_pair", name, given, meaning);
  return {Parameter<First>::from(first_name, items[0]), Parameter<Second>::from(second_name, items[1])};
}

/// A Python signature, taken apart.
struct Signature {
  /// `text` is such as "f(x, experts: Experts) -> torch.Tensor". `annotations` fill in those that it lacks.
  Signature(const std::string& text, const std::vector<std::string>& annotations);

  std::string function;
  std::vector<std::string> parameters;
  std::string for_stub;
};

/// Defines the Python function that `text` describes. It converts its arguments from left to right, by the
/// types of `function`'s parameters.
template <class Result, class... Types>
void def(nb::module_& module, const std::string& text, const std::function<Result(Types...)>& function) {
  const Signature signature(text, {Parameter<std::decay_t<Types>>::annotation()...});
  [&]<size_t... I>(std::index_sequence<I...>) {
    const auto call = [function, names = signature.parameters](decltype(void(I), nb::handle())... given) {
      return std::apply(function, std::tuple<std::decay_t<Types>...>{
                                      Parameter<std::decay_t<Types>>::from(names[I].c_str(), given)...});
    };
    module.def(signature.function.c_str(), call, nb::arg(signature.parameters[I].c_str()).none()...,
               nb::sig(signature.for_stub.c_str()));
  }
  (std::index_sequence_for<Types...>{});
}

template <class Function>
void def(nb::module_& module, const std::string& text, const Function& function) {
  def(module, text, std::function(function));
}

}  // namespace turnout::python
