"""Compares committed bindings with C headers. Run by scripts/test-bindings.

A Rust program prints each size, alignment, offset and constant as a C assertion, and a C compiler
checks those against the headers. No C is linked or run, so a cross compiler will do.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Bindings:
    module: Path
    """The file that includes generated.rs. That and headers.h are beside it."""
    mistakes: dict[str, tuple[str, str]]
    """Edits of generated.rs that must be noticed, by the C expression that each makes wrong."""


BINDINGS = [
    Bindings(
        Path("transport-rdma/src/verbs/sys/mod.rs"),
        {
            "offsetof(struct ibv_sge, lkey)": ("pub length: u32", "pub length: u64"),
            "IBV_WR_BIND_MW": ("IBV_WR_BIND_MW: Type = 8", "IBV_WR_BIND_MW: Type = 9"),
        },
    ),
    Bindings(
        Path("transport-ucx/sys/src/lib.rs"),
        {"sizeof(ucs_cpu_set_t)": ("; 16usize]", "; 8usize]")},
    ),
]

# Later releases add fields at the end of these, but use none that the caller has not asked for: UCX
# by a field mask, and libibverbs by the version of the function.
MAY_GROW = re.compile(r"ibv_port_attr|ucp_(\w+_)?(params|param|attr)(_t)?")
# These count the members of an enumeration, and grow with it. Nothing uses them.
COUNTS = {"UCS_MEMORY_TYPE_LAST", "UCS_MEMORY_TYPE_UNKNOWN"}

Fields = list[tuple[str, str]]


@dataclass
class Fact:
    c: str
    rust: str
    relation: str = "=="
    is_portable: bool = True
    """False from a pthread type on. Only the library touches those fields, and allocates them."""


def fields_of(records: dict[str, Fields], name: str) -> Iterator[tuple[str, str, str]]:
    """Each field's path in C, its path in Rust and its type, also inside unnamed records."""
    for field, kind in records[name]:
        # bindgen names anonymous members, and adds an underscore to Rust's keywords.
        in_c = "" if field.startswith("__bindgen_anon") else re.sub(r"^type_$", "type", field)
        if in_c:
            yield in_c, field, kind
        if "__bindgen_ty" in kind and kind in records:
            for c, rust, inner in fields_of(records, kind):
                yield f"{in_c}.{c}".lstrip("."), f"{field}.{rust}", inner


def layouts(source: str) -> Iterator[Fact]:
    found = re.findall(r"^pub (struct|union) (\w+) \{\n(.*?)^\}", source, re.M | re.S)
    records = {name: re.findall(r"^    pub (\w+):\s+(.*?),?$", it, re.M) for _, name, it in found}
    for keyword, name, _ in found:
        # Leave out unnamed records, opaque ones and the table of functions.
        if "__bindgen_ty" in name or not records[name] or name == "Ucp":
            continue
        c_type = name if name.endswith("_t") else f"{keyword} {name}"
        is_portable = True
        for c, rust, kind in fields_of(records, name):
            is_portable &= not kind.startswith("pthread_")
            size = f"size_of_field(|it: *const {name}| unsafe {{ &raw const (*it).{rust} }})"
            yield Fact(f"offsetof({c_type}, {c})", f"offset_of!({name}, {rust})", "==", is_portable)
            yield Fact(f"sizeof((({c_type} *)0)->{c})", size, "==", is_portable)
        relation = ">=" if MAY_GROW.fullmatch(name) else "=="
        yield Fact(f"sizeof({c_type})", f"size_of::<{name}>()", relation, is_portable)
        yield Fact(f"_Alignof({c_type})", f"align_of::<{name}>()")


def constants(source: str) -> Iterator[Fact]:
    """They stand alone, in a module, or as flags in the `impl` of a newtype."""
    pattern = r"^(?:(pub mod|impl) (\w+) \{|(    )?pub const (\w+):)"
    scope = "{}"
    for keyword, owner, is_inside, name in re.findall(pattern, source, re.M):
        if keyword:
            scope = owner + ("::{}.0" if keyword == "impl" else "::{}")
        elif name not in COUNTS:
            yield Fact(name, scope.format(name) if is_inside else name)


def build_crates(folder: str) -> list[str]:
    """Builds the crates that the bindings use, and returns the options that give them to rustc."""
    cargo = ["cargo", "build", "--quiet", "--locked", "--package=ucx-sys", f"--target-dir={folder}"]
    output = subprocess.check_output([*cargo, "--message-format=json-render-diagnostics"])
    messages = map(json.loads, output.splitlines())
    files = {
        it["target"]["name"]: it["filenames"][0]
        for it in messages
        if it["reason"] == "compiler-artifact"
    }
    return [
        f"-L{folder}/debug/deps",
        *(f"--extern={it}={files[it]}" for it in ("libc", "libloading")),
    ]


def measure(module: Path, facts: list[Fact], options: list[str], work: Path) -> list[str]:
    """The value that Rust gives each fact."""
    values = ",\n".join(f"{it.rust} as i128" for it in facts)
    (work / "main.rs").write_text(f"""
        #[path = {json.dumps(str(module.resolve()))}]
        mod sys;
        use {{std::mem::offset_of, sys::*}};
        fn size_of_field<T, F>(_: fn(*const T) -> *const F) -> usize {{ size_of::<F>() }}
        fn main() {{ for value in [{values}] {{ println!("{{value}}") }} }}
    """)
    rustc = ["rustc", "--edition=2024", "--cap-lints=allow", *options, f"--out-dir={work}"]
    subprocess.run([*rustc, work / "main.rs"], check=True)
    return subprocess.check_output([work / "main"], text=True).split()


def complaints(compiler: list[str], headers: Path, measured: list[tuple[Fact, str]]) -> str:
    """What the compiler says of the facts that do not hold."""
    lines = [headers.read_text(), "#include <stddef.h>"]
    for fact, value in measured:
        lines.append(
            f'_Static_assert({fact.c} {fact.relation} {value}, "{fact.c} is {value} in Rust");'
        )
    command = [*compiler, "-fsyntax-only", "-w", "-fno-diagnostics-show-caret", "-xc", "-"]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    return f"{result.stderr}exit status {result.returncode}\n" if result.returncode else ""


def compare(
    bindings: Bindings, options: list[str], native: list[str], cross: list[str], work: Path
) -> bool:
    folder = bindings.module.parent
    headers, source = folder / "headers.h", (folder / "generated.rs").read_text()
    facts = [*layouts(source), *constants(source)]
    measured = list(zip(facts, measure(bindings.module, facts, options, work), strict=True))
    portable = [(fact, value) for fact, value in measured if fact.is_portable]
    holds = True
    for compiler, these in (native, measured), (cross, portable):
        said = complaints(compiler, headers, these)
        print(
            f"{said}{'FAILED' if said else 'ok'}: {len(these)} values of {folder}, by {compiler[0]}"
        )
        holds &= not said

    # The check itself must be able to fail.
    for right, wrong in bindings.mistakes.values():
        source = source.replace(right, wrong)
    (work / "generated.rs").write_text(source)
    values = measure(Path(shutil.copy(bindings.module, work)), facts, options, work)
    for compiler in native, cross:
        said = complaints(compiler, headers, list(zip(facts, values, strict=True)))
        for expression in bindings.mistakes:
            if f'"{expression} is ' not in said:
                print(f"FAILED: {compiler[0]} does not notice a wrong {expression}")
                holds = False
    return holds


def main() -> None:
    folder, cross, *flags = sys.argv[1:]
    options = build_crates(folder)
    with tempfile.TemporaryDirectory() as work:
        results = [
            compare(it, options, ["cc", *flags], [cross, *flags], Path(work)) for it in BINDINGS
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
