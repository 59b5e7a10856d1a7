"""What a script's own source says about it, before it runs."""

import ast
from contextlib import suppress
from pathlib import Path

from reknit.cluster.job import Job

_WAYS_INTO_RUN = ".Run", "tensorflow.fit"


def names_in(job: Job) -> set[str]:
    """The packages that the script imports, and the names that it takes from anything."""
    stem = Path(*job.module.split(".")) if job.module else None
    names: set[str] = set()
    for path in [stem.with_suffix(".py"), stem / "__main__.py"] if stem else [Path(job.script or "")]:
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    dotted = (getattr(node, "module", None) or "", *(alias.name for alias in node.names))
                    names |= {name.partition(".")[0] for name in dotted}
                elif isinstance(node, ast.Attribute) and ast.unparse(node).endswith(_WAYS_INTO_RUN):
                    names.add("Run")
    return names
