//! The agent's modules form no cycle: each imports only those that come before it.

// Lets helper functions unwrap, as tests may.
#![cfg(test)]

use std::{fs, path::Path};

const LAYERS: &str = "paths store lock config_file overrides_file kernel discovery replay api input actuator history controllers runtime doctor cli fuzz";

/// The first name of each path that starts at `crate`.
fn imports(source: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for tree in source.split("crate::").skip(1) {
        let (mut depth, mut starts) = (0, vec![usize::from(tree.starts_with('{'))]);
        for (at, character) in tree.char_indices() {
            match character {
                '{' => depth += 1,
                '}' => depth -= 1,
                ',' if depth == 1 => starts.push(at + 1),
                _ => {}
            }
            if depth == 0 {
                break;
            }
        }
        let is_end = |character: char| !character.is_alphanumeric() && character != '_';
        names.extend(starts.iter().filter_map(|at| tree[*at..].trim_start().split(is_end).next()));
    }
    names
}

fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

#[test]
fn imports_are_found_in_trees_and_in_paths() {
    assert_eq!(imports("use crate::{a::{b, c}, d};\nlet _ = crate::e::f(1, g);"), ["a", "d", "e"]);
}

#[test]
fn no_module_imports_a_later_one() {
    let layers: Vec<_> = LAYERS.split_whitespace().collect();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module != "lib" && module != "bin" {
            let place = layers.iter().position(|layer| *layer == module).expect("a listed module");
            for import in imports(&sources(&path)) {
                assert!(!layers[place + 1..].contains(&import), "{module} imports {import}");
            }
        }
    }
}
