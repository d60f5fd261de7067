"""Turning a Triton function into a Python function in which each step is a call of `language`.

Python would give `and`, `range`, `min` and a plain number other meanings than the compiler does.
"""

import ast
import copy
import itertools
from types import FunctionType, ModuleType

from triton.runtime.jit import JITFunction

from kit.kernels.observer import RUNTIME

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift",
    ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not",
}  # fmt: skip


def rewrite(function: JITFunction, language: ModuleType) -> FunctionType:
    """The result keeps the file, the line numbers and the globals of `function`."""
    plain = function.fn
    code = plain.__code__
    (definition,) = ast.parse(function.src).body
    assert isinstance(definition, ast.FunctionDef)
    decorators = itertools.takewhile(_is_above_def, function.raw_src)
    ast.increment_lineno(definition, function.starting_line_number + len(list(decorators)) - 1)

    rewriter = _Rewriter(definition, code.co_filename, {*code.co_varnames, *code.co_cellvars})
    definition.body = [rewriter.visit(statement) for statement in definition.body]
    _strip_signature(definition)
    # An outer function hands in `language` and the closure, so nothing is added to the globals.
    module = ast.parse(f"def outer({', '.join([RUNTIME, *code.co_freevars])}): return inner")
    assert isinstance(module.body[0], ast.FunctionDef)
    module.body[0].body.insert(0, definition)
    made: dict[str, FunctionType] = {}
    compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec")
    exec(compiled, plain.__globals__, made)

    inner = made["outer"](language, *(cell.cell_contents for cell in plain.__closure__ or ()))
    inner.__code__ = inner.__code__.replace(co_name=code.co_name)
    inner.__qualname__ = plain.__qualname__
    inner.__defaults__ = tuple(map(language.plain, plain.__defaults__ or ()))
    inner.__kwdefaults__ = plain.__kwdefaults__
    return inner


def _is_above_def(line: str) -> bool:
    return not line.lstrip().startswith("def ")


def _strip_signature(definition: ast.FunctionDef) -> None:
    """Annotations and defaults were evaluated where the function was defined."""
    definition.name = "inner"
    definition.returns = None
    parameters = definition.args
    parameters.defaults = []
    parameters.kw_defaults = [None] * len(parameters.kwonlyargs)
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None


def _step(name: str, at: ast.AST, *args: ast.expr | str | int) -> ast.Call:
    """`language.name(*args)`, on the line of `at`."""
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())
    nodes = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    call = ast.copy_location(ast.Call(function, nodes, []), at)
    # Python names the line on which a method's name ends, which should be the step's first.
    function.lineno = function.end_lineno = call.lineno
    function.col_offset = function.end_col_offset = call.col_offset
    return call


class _Rewriter(ast.NodeTransformer):
    def __init__(self, definition: ast.FunctionDef, file: str, local_names: set[str]) -> None:
        self.file = file
        self.local_names = local_names
        self.temporaries = (f"{RUNTIME}_{number}" for number in itertools.count())
        self.constants = {
            ast.unparse(node.target)
            for node in ast.walk(definition)
            if isinstance(node, ast.AnnAssign) and "constexpr" in ast.unparse(node.annotation)
        }

    def kept(self, node: ast.expr) -> tuple[ast.NamedExpr, ast.Name]:
        """An expression that computes `node` and keeps its value, and the name of that value."""
        name = next(self.temporaries)
        keeping = ast.NamedExpr(ast.Name(name, ast.Store()), self.visit(node))
        return keeping, ast.Name(name, ast.Load())

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_global = isinstance(node.ctx, ast.Load) and node.id not in self.local_names
        return _step("plain", node, node) if is_global else node

    def visit_List(self, node: ast.List) -> ast.expr:
        items = [self.visit(item) for item in node.elts]
        return ast.copy_location(ast.Tuple(items, node.ctx), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        return _step("plain", node, node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        return _step("attribute", node, self.visit(node.value), node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        self.generic_visit(node)
        node.value = _step("Indexed", node, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        call = _step("call", node, node.func, *node.args)
        call.keywords = node.keywords
        return call

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return _step("unary", node, OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        left, right = self.visit(node.left), self.visit(node.right)
        return _step("binary", node, OPERATORS[type(node.op)], left, right)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operator, *further = node.ops
        if further:  # a < b < c
            first = ast.Compare(node.left, [operator], node.comparators[:1])
            middle = copy.deepcopy(node.comparators[0])
            rest = ast.Compare(middle, further, node.comparators[1:])
            pairs: list[ast.expr] = [ast.copy_location(pair, node) for pair in (first, rest)]
            return self.visit(ast.copy_location(ast.BoolOp(ast.And(), pairs), node))
        self.generic_visit(node)
        if type(operator) not in OPERATORS:  # `is` and `in`
            return node
        return _step("binary", node, OPERATORS[type(operator)], node.left, *node.comparators)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """Only a constant cuts it short."""
        first, *others = node.values
        if not others:
            return self.visit(first)
        is_or = isinstance(node.op, ast.Or)
        keeping, left = self.kept(first)
        right = self.visit(ast.copy_location(ast.BoolOp(node.op, others), node))
        joined = _step("logical", node, is_or, left, right)
        settled = _step("settles", node, is_or, keeping)
        return ast.copy_location(ast.IfExp(settled, left, joined), node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        keeping, test = self.kept(node.test)
        sides = [_step("side", node, test, self.visit(side)) for side in (node.body, node.orelse)]
        return ast.copy_location(ast.IfExp(_step("truth", node, keeping), *sides), node)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        names = {one.id for one in ast.walk(node.targets[0]) if isinstance(one, ast.Name)}
        node.value = self.visit(node.value)
        if names.isdisjoint(self.constants):
            node.value = _step("variable", node, node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        before = copy.copy(node.target)
        before.ctx = ast.Load()
        after = ast.copy_location(ast.BinOp(before, node.op, node.value), node)
        return self.visit(ast.copy_location(ast.Assign([node.target], after), node))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        operands = [self.visit(one) for one in (node.test, node.msg) if one is not None]
        return ast.copy_location(ast.Expr(_step("assertion", node, *operands)), node)

    def visit_branches(self, node: ast.If | ast.For | ast.While) -> ast.stmt:
        """Each gets a call at its start. A trace function would triple the time."""
        self.generic_visit(node)
        if not isinstance(node, ast.For):
            node.test = _step("truth", node.test, node.test)
        for block in filter(None, (node.body, node.orelse)):
            block.insert(0, ast.Expr(_step("entering", block[0], self.file, block[0].lineno)))
        return node

    visit_If = visit_For = visit_While = visit_branches
