"""The source files of a user's method, whose edits make its finished trials obsolete."""

import ast
import hashlib
import pkgutil
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from ddl_mpi.methods import find_method

_DIGEST_LENGTH = 12


class MethodCode(NamedTuple):
    digest: str
    """Of the modules' names and contents, so that moving their directory changes nothing."""
    file_digests: dict[str, str]
    """By absolute path."""


def fingerprint_method(name: str) -> MethodCode | None:
    """Digest the module of `module:Class` and the user's modules that it imports. None for a built-in method.

    Imports are read from the source, so that those inside functions count too.
    """
    find_method(name)  # importing it may extend sys.path
    method_module, separator, _ = name.partition(":")
    pending, visited, paths = [method_module] if separator else [], {""}, {}
    while pending:
        if (module := pending.pop()) in visited:
            continue
        visited.add(module)
        pending.append(module.rpartition(".")[0])
        if (spec := _find_module(module)) and spec.has_location and _is_user_module(spec, method_module):
            paths[module] = path = Path(str(spec.origin)).absolute()
            pending.extend(_list_imports(path, spec.parent or ""))
    if not paths:
        return None
    digests = {module: _digest_file(path) for module, path in sorted(paths.items())}
    digest = hashlib.sha256(repr(digests).encode()).hexdigest()[:_DIGEST_LENGTH]
    return MethodCode(digest, {str(paths[module]): digests[module] for module in digests})


def find_changed_file(file_digests: Mapping[str, str]) -> str | None:
    """Return a file whose content differs from its digest, if there is one."""
    return next((path for path, digest in file_digests.items() if _digest_file(Path(path)) != digest), None)


def _digest_file(path: Path) -> str:
    """A file that cannot be read has the empty digest."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""


def _find_module(name: str) -> ModuleSpec | None:
    """Unlike `find_spec`, this imports no parent package."""
    parent_name = name.rpartition(".")[0]
    if not parent_name:
        with suppress(ValueError):  # an imported module without a spec, such as __main__
            return find_spec(name)
        return None
    parent = _find_module(parent_name)
    finders = map(pkgutil.get_importer, (parent and parent.submodule_search_locations) or ())
    return next((spec for finder in finders if finder and (spec := finder.find_spec(name))), None)


def _is_user_module(spec: ModuleSpec, method_module: str) -> bool:
    """Of installed packages, only the method's own counts. ddl-mpi counts by its version."""
    package, path = spec.name.partition(".")[0], Path(str(spec.origin))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_library = is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))
    return package != "ddl_mpi" and (not is_library or package == method_module.partition(".")[0])


def _list_imports(path: Path, package: str) -> Iterator[str]:
    """Yield every name that may be an imported module, including literal arguments of `import_module`."""
    try:
        tree = ast.parse(path.read_bytes())
    except OSError, SyntaxError, ValueError:  # such as a compiled extension, which counts by its bytes alone
        return
    for node in ast.walk(tree):
        with suppress(ImportError):  # a relative import outside a package fails only if it runs
            match node:
                case ast.Import(names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(module, names, level):
                    base = resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in names)
                case ast.Call(function, [ast.Constant(str(name)), *_]):
                    if ast.unparse(function).endswith(("import_module", "__import__")):
                        yield resolve_name(name, package)
