"""Whatever the packages keep for the life of the process has a limit, or a reason to need none.

The soak tests find what grows as a model trains. This reads the source, so it also covers the
paths that they do not take.
"""

import ast

from support import ROOT

UNLIMITED = {
    "one for each device": {
        "cuda.cublaslt._handle",
        "cuda.driver._context",
        "torch._host.describe",
    },
    "one for each kernel, which a graph may launch at any time": {
        "cuda.driver._load",
        "rocm.driver._load",
    },
    "one for each function, class or constant in the source": {
        "capabilities.Architecture.needs",
        "interpreter._rewritten",
        "torch._convert.layers._subclass",
        "torch._upload._tables",
        "torch.ops._fusions.REGISTERED",
        "torch.tensor._dispatch._HANDLERS",
        "torch.tensor._storage.KINDS",
    },
    "one for each choice of casts, however many objects spell it": {
        "first_use._passed",
        "torch._context.SETTINGS",
        "torch.tensor._quantizers._PAIRS",
    },
    "one for each thing that was traced, captured or converted": {
        "jax._ffi._handlers",
        "jax._recipes_in_step._settled",
        "torch._context._registered",
        "torch._layer_host._in_graphs",
        "torch._watching._BY_NUMBER",
        "torch._watching._LABELS",
    },
    "its own code removes entries": {
        "_inspection.session._open",
        "dispatch._overrides",
        "jax._state._converted",
        "torch._autocast._traced",
        "torch._gathered.SOURCES",
        "torch._watching._CANDIDATES",
    },
}
_EMPTY = "dict", "list", "set", "defaultdict", "OrderedDict", "Counter", "deque"


def last_name(node):
    return getattr(node, "attr", getattr(node, "id", None))


def is_unlimited_cache(node):
    if isinstance(node, ast.Call) and last_name(node.func) == "lru_cache":
        limits = [*node.args, *(each.value for each in node.keywords)]
        return any(ast.unparse(limit) == "None" for limit in limits)
    return last_name(node) == "cache"


def is_there_to_be_filled(node):
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Dict | ast.List) and ast.unparse(node) in ("{}", "[]")
    name = last_name(node.func)
    empty = name in _EMPTY and not node.keywords and (name == "defaultdict" or not node.args)
    return empty or is_unlimited_cache(node.func)


def unlimited(body):
    """The names in a module or class. Weak containers are left to the garbage collector."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}.{name}" for name in unlimited(node.body))
        elif isinstance(node, ast.FunctionDef):
            if ast.unparse(node.args) and any(map(is_unlimited_cache, node.decorator_list)):
                yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign) and is_there_to_be_filled(node.value):
            yield ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])


def test_each_kind_is_recognised():
    source = """
a: dict[int, int] = {}
b = collections.defaultdict(list)
c = functools.lru_cache(maxsize=None)(int)
class D:
    seen = set()
    @functools.cache
    def f(self): ...
limited, table = lru_cache(maxsize=8)(int), {1: 2}
recent = deque(maxlen=8)
@cache
def once(): ...
"""
    assert list(unlimited(ast.parse(source).body)) == ["a", "b", "c", "D.seen", "D.f"]


def test_every_cache_has_a_limit_or_a_reason():
    found = {
        ".".join((*path.relative_to(ROOT).with_suffix("").parts[2:], name))
        for folder in ("core", "backends", "frontends")
        for path in (ROOT / folder).rglob("*.py")
        for name in unlimited(ast.parse(path.read_text()).body)
    }
    assert found == set().union(*UNLIMITED.values())
