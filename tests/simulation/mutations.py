"""Takes a rule out of the core. A rule is the statement below a `# Rule: <words>.` comment.

A mutation takes that statement and its module's `Source`, and returns what replaces it. It goes
by the statement's structure alone, so that anything in the core may be renamed.
"""

import ast
import inspect
import pkgutil
import re
from importlib import import_module
from types import FunctionType

import sagas.core

MODULES = [
    import_module(f"sagas.core.{each.name}") for each in pkgutil.iter_modules(sagas.core.__path__)
]


def comments(module):
    """The words and the line number of each rule."""
    for number, line in enumerate(inspect.getsource(module).splitlines(), 1):
        if found := re.search(r"# Rule: *(.*)", line):
            yield found[1].removesuffix("."), number


class Source:
    def __init__(self, module):
        self.tree, self._lines = ast.parse(inspect.getsource(module)), dict(comments(module))
        self._statements = sorted(_all(ast.stmt, self.tree), key=lambda each: each.lineno)

    def rule(self, words):
        return next(each for each in self._statements if each.lineno > self._lines[words])

    def below(self, statement):
        """The later statements with the same indentation."""
        later = self._statements[self._statements.index(statement) + 1 :]
        return [each for each in later if each.col_offset == statement.col_offset]


def remove(rule, mutation, monkeypatch):
    [module] = [each for each in MODULES if rule in dict(comments(each))]
    source = Source(module)
    statement = source.rule(rule)
    _replace(source.tree, statement, mutation(statement, source))
    mutated = dict(vars(module))
    exec(compile(ast.unparse(ast.fix_missing_locations(source.tree)), "<mutant>", "exec"), mutated)
    # Other modules have imported these functions, so each keeps its identity and gets new code.
    originals = dict(_functions(vars(module), module.__name__))
    for label, function in _functions(mutated, module.__name__):
        if function.__code__.co_filename == "<mutant>":
            monkeypatch.setattr(originals[label], "__code__", function.__code__)


def skip(statement, source):
    return ast.Pass()


def never(statement, source):
    """Its condition, or the value that it assigns, is false."""
    setattr(statement, "test" if isinstance(statement, ast.If) else "value", ast.Constant(False))
    return statement


def always(statement, source):
    statement.test = ast.Constant(True)
    return statement


def assume(value):
    """It returns this."""

    def mutation(statement, source):
        statement.value = ast.Constant(value)
        return statement

    return mutation


def drop_operand(index):
    def mutation(statement, source):
        del _all(ast.BoolOp, statement)[0].values[index]
        return statement

    return mutation


def keep(kind, field, index=None):
    """The outermost expression of this kind is reduced to one of its parts."""

    def mutation(statement, source):
        whole = _all(kind, statement)[0]
        part = getattr(whole, field)
        _replace(statement, whole, part if index is None else part[index])
        return statement

    return mutation


def and_to_or(statement, source):
    both = next(each for each in _all(ast.BoolOp, statement) if isinstance(each.op, ast.And))
    both.op = ast.Or()
    return statement


def for_every_element(statement, source):
    """`if len(xs) == 1 and <test of xs[0]>` does to each of `xs` what it did to the only one."""
    only_one = statement.test.values.pop(0)
    elements = ast.unparse(only_one.left.args[0])
    [loop] = ast.parse(f"for {elements}[0] in {elements}[:]: pass").body
    loop.body = [statement]
    return loop


def assign_first_branch_of(other):
    """It assigns the `a` of the other rule's `a if condition else b`."""

    def mutation(statement, source):
        statement.value = source.rule(other).value.body
        return statement

    return mutation


def also_call_body_of(other, argument):
    """The function that the other rule guards is called too, with one of this call's arguments."""

    def mutation(statement, source):
        call = ast.Call(source.rule(other).body[0].value.func, [statement.value.args[argument]], [])
        return ast.Expr(ast.Tuple([call, statement.value], ast.Load()))

    return mutation


def give_way_to_check(distance):
    """It gives way to the `if` that is so many statements further down."""

    def mutation(statement, source):
        later = source.below(statement)[distance - 1].test
        statement.test = ast.BoolOp(ast.And(), [statement.test, ast.UnaryOp(ast.Not(), later)])
        return statement

    return mutation


def _all(kind, tree):
    """Outermost first."""
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def _replace(tree, old, new):
    class Replace(ast.NodeTransformer):
        def visit(self, node):
            return new if node is old else self.generic_visit(node)

    Replace().visit(tree)


def _functions(namespace, module):
    for name, value in list(namespace.items()):
        if isinstance(value, FunctionType) and value.__module__ == module:
            yield name, value
        elif isinstance(value, type) and value.__module__ == module:
            for method, function in _functions(vars(value), module):
                yield f"{name}.{method}", function
