//! Rules of the design that the compiler does not hold by itself, checked on the source text.

use std::{fs, path::Path};

/// Each source file under `folder` that is no test, with its lines of code up to its own tests.
fn sources(folder: &str) -> Vec<(String, Vec<String>)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut paths, mut sources) = (vec![root.join(folder)], Vec::new());
    while let Some(path) = paths.pop() {
        if ["simulation", "golden.rs", "rules.rs"].iter().any(|test| path.ends_with(test)) {
            continue;
        }
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let text = fs::read_to_string(&path).unwrap();
        let code = text.lines().take_while(|line| *line != "mod tests {");
        let code = code.filter(|line| !line.trim_start().starts_with("//")).map(str::to_owned);
        sources.push((path.strip_prefix(&root).unwrap().display().to_string(), code.collect()));
    }
    assert!(sources.len() > 20, "only {} files were found in {folder}", sources.len());
    sources
}

#[test]
fn the_protocol_names_no_runtime_clock_lock_or_io() {
    let forbidden = "tokio futures async now() elapsed SystemTime Mutex thread:: net:: fs:: io:: \
                     libc rustix engine";
    let mut found = Vec::new();
    for (path, lines) in sources("protocol") {
        // `Env::now` is the time that the driver has given.
        for line in lines.iter().map(|it| it.replace("env.now()", "")) {
            let names = forbidden.split_whitespace().filter(|name| line.contains(name));
            found.extend(names.map(|name| format!("{path}: {name}")));
        }
    }
    assert_eq!(found, [""; 0]);
}

#[test]
fn only_plain_messages_have_fields_that_other_files_can_reach() {
    // These are passed from one owner to another, and have no invariants.
    let messages = "Announcement Attachment Capabilities Choice Config DialOrder Ended Greeting Offered \
                    Origin Part Place Placement Preferences Published RawFrame ReceiveJob \
                    ReceiveRequest Received Request ServeJob Standing Started StreamJob Success \
                    Task Ticket Work";
    let mut found = Vec::new();
    for (path, lines) in [sources("protocol"), sources("engine")].concat() {
        let mut current = None;
        for line in &lines {
            let name = line.split_once("struct ").filter(|_| !line.starts_with(' '));
            let is_tuple_field = name.is_some_and(|(_, rest)| rest.contains("(pub"));
            let name = name.and_then(|(_, rest)| rest.split(|c: char| !c.is_alphanumeric()).next());
            current = name.or(current).filter(|_| line != "}");
            if let Some(owner) = current.filter(|_| {
                is_tuple_field || line.starts_with("    pub ") || line.starts_with("    pub(")
            }) && !messages.split_whitespace().any(|message| message == owner)
            {
                found.push(format!("{path}: {owner}"));
            }
            current = current.filter(|_| name.is_none() || line.ends_with('{'));
        }
    }
    assert_eq!(found, [""; 0]);
}

/// A private field of a struct in a `mod.rs` is open to every file of its folder.
#[test]
fn a_struct_that_a_folder_shares_holds_only_owners_and_no_table_or_flag() {
    let tables = ["Vec", "Map<", "Set<", "Mutex<", "Cell<", "Atomic", "Option<", ": bool"];
    let (mut fields, mut found) = (0, Vec::new());
    for (path, lines) in [sources("protocol"), sources("engine")].concat() {
        let mut is_field = false;
        for line in lines.iter().filter(|_| path.ends_with("mod.rs")) {
            is_field = (is_field || line.contains("struct ")) && line != "}";
            fields += usize::from(is_field);
            if is_field && tables.iter().any(|table| line.contains(table)) {
                found.push(format!("{path}: {line}"));
            }
        }
    }
    assert!(fields > 10, "only {fields} fields were found");
    assert_eq!(found, [""; 0]);
}
