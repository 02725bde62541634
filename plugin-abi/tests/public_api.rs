//! The built-in backends use only what the author of a plugin can: nothing that core hides.
//!
//! This reads source text, and resolves no types. So a backend's own item with the name of a hidden
//! one is a false alarm, and a function that is called through an alias of its type goes unseen.

use std::{
    fs,
    path::{Path, PathBuf},
};

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match path.is_dir() {
        true => entries(path).iter().flat_map(|entry| rust_files(entry)).collect(),
        false => Vec::from_iter(path.extension().filter(|it| *it == "rs").map(|_| path.into())),
    }
}

fn is_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter| !is_name(letter)).filter(|name| !name.is_empty())
}

fn without_comments(source: &str) -> String {
    Vec::from_iter(source.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n")
}

/// The type of the last `impl` block in `before`.
fn implemented_type(before: &str) -> &str {
    let header = before.lines().rfind(|line| line.starts_with("impl")).unwrap();
    names(header).find(|name| name.len() > 1 && name.starts_with(char::is_uppercase)).unwrap()
}

/// How code would mention each `#[doc(hidden)]` item of `source`.
fn hidden_items(source: &str) -> Vec<String> {
    const KINDS: [&str; 9] =
        ["fn", "struct", "enum", "trait", "type", "const", "static", "mod", "use"];
    let (source, mut mentions) = (without_comments(source), Vec::new());
    for (at, _) in source.match_indices("#[doc(hidden)]") {
        let (before, rest) = source.split_at(at);
        let item = &rest[rest.find("pub ").expect("a hidden item is public")..];
        let head = &item[..item.find(['{', ';', '=']).unwrap()];
        let words = Vec::from_iter(names(head).take_while(|word| *word != "self"));
        let kind = words.iter().position(|word| *word == "fn");
        let kind = kind.or_else(|| words.iter().position(|word| KINDS.contains(word)));
        let kind = kind.unwrap_or_else(|| panic!("cannot check this hidden item: {head}"));
        assert!(words[kind] != "use", "hide an item where it is defined, not at `{head}`");
        let name = words[kind + 1];
        if before.ends_with(' ') {
            mentions.push(format!("{}::{name}", implemented_type(before)));
            mentions.extend(names(head).any(|word| word == "self").then(|| format!(".{name}")));
        } else if words[kind] == "mod" {
            mentions.push(format!("transport_core::{name}"));
        } else {
            mentions.push(name.into());
        }
    }
    mentions
}

fn mentions(code: &str, item: &str) -> bool {
    code.match_indices(item).any(|(at, _)| {
        let starts = item.starts_with('.') || !code[..at].ends_with(is_name);
        starts && !code[at + item.len()..].starts_with(is_name)
    })
}

#[test]
fn no_backend_uses_an_item_that_core_hides() {
    let read = |file: &PathBuf| fs::read_to_string(file).unwrap();
    let core = rust_files(&workspace().join("transport-core/src"));
    let hidden = Vec::from_iter(core.iter().flat_map(|file| hidden_items(&read(file))));
    assert!(hidden.iter().any(|item| item == "Region::lend"), "{hidden:?}");

    let is_backend = |folder: &PathBuf| {
        let name = folder.file_name().unwrap().to_string_lossy();
        let prefixes = ["transport-", "device-", "copy-", "examples"];
        name != "transport-core" && prefixes.iter().any(|prefix| name.starts_with(prefix))
    };
    let backends = Vec::from_iter(entries(workspace()).into_iter().filter(is_backend));
    assert!(backends.len() >= 7, "{backends:?}");
    let mut uses = Vec::new();
    for file in backends.iter().flat_map(|folder| rust_files(folder)) {
        let code = without_comments(&read(&file));
        // A method needs no import. Any other item comes in through a file that names core.
        let in_scope =
            |item: &&String| item.contains(['.', ':']) || code.contains("transport_core");
        let used = hidden.iter().filter(in_scope).filter(|item| mentions(&code, item));
        uses.extend(used.map(|item| format!("{} uses `{item}`", file.display())));
    }
    assert!(uses.is_empty(), "document these in core, or do without them: {uses:#?}");
}

#[test]
fn hidden_types_functions_and_methods_are_found_by_their_whole_names() {
    let source = "#[doc(hidden)]\n#[derive(Clone)]\npub struct Terms;\nimpl<'a> Pairing<'a> {\n    \
        #[doc(hidden)]\n    pub const fn new() {}\n    #[doc(hidden)]\n    pub fn peek(&self) {}\n}";
    assert_eq!(hidden_items(source), ["Terms", "Pairing::new", "Pairing::peek", ".peek"]);
    assert!(mentions("use a::{Terms};", "Terms") && mentions("pairing.peek()", ".peek"));
    assert!(!mentions("OurTerms", "Terms") && !mentions("pairing.peek_at()", ".peek"));
}
