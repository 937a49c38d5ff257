//! The manual's links lead somewhere, both in the repository and in rustdoc.

use std::{fs, path::Path};

/// The pages that rustdoc does not render.
const FOR_MAINTAINERS: [&str; 5] =
    ["architecture", "evidence", "formats", "performance", "sandbox"];

fn read(path: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn pages() -> Vec<String> {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name != "images").collect()
}

/// What stands between each `open` and the next `close`, outside code.
fn targets(text: &str, open: &str, close: char) -> Vec<String> {
    let prose: String = text.split('`').step_by(2).collect();
    prose.split(open).skip(1).map(|rest| rest.split(close).next().unwrap().to_owned()).collect()
}

fn assert_exists(target: &str) {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let is_heading = |line: &str| {
        let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        line.starts_with('#')
            && title.replace(|c: char| c != '-' && !c.is_alphanumeric(), "") == anchor
    };
    let text = read(file);
    assert!(anchor.is_empty() || text.lines().any(is_heading), "{target} names no heading");
}

#[test]
fn every_page_is_in_the_readme_and_in_rustdoc() {
    let (links, modules) = (targets(&read("README.md"), "](", ')'), read("src/manual/mod.rs"));
    links.iter().for_each(|link| assert_exists(link));
    targets(&read("CHANGELOG.md"), "](", ')').iter().for_each(|link| assert_exists(link));
    for page in pages() {
        assert!(links.contains(&format!("docs/{page}")), "the README lacks {page}");
        assert!(modules.contains(&format!("{page}\"")), "src/manual/mod.rs lacks {page}");
    }
}

#[test]
fn every_link_between_pages_is_defined_for_both() {
    let for_rustdoc = read("src/manual/links.md");
    for page in pages() {
        let text = read(&format!("docs/{page}"));
        for link in targets(&text, "](", ')').iter().filter(|link| !link.starts_with("https://")) {
            if link.starts_with("images/") {
                let image = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(link);
                assert!(image.is_file(), "{page}: {link} is missing");
                continue;
            }
            assert!(link.starts_with('#'), "{page}: rustdoc cannot follow the inline link {link}");
            assert_exists(&format!("docs/{page}{link}"));
        }
        for label in targets(&text, "][", ']') {
            let (name, anchor) = label.split_at(label.find('#').unwrap_or(label.len()));
            assert_exists(&format!("docs/{name}.md{anchor}"));
            let own = format!("[{label}]: {name}.md{anchor}");
            assert!(text.lines().any(|line| line == own), "{page} lacks {own}");
            if FOR_MAINTAINERS.contains(&page.trim_end_matches(".md")) {
                continue;
            }
            let shared = if FOR_MAINTAINERS.contains(&name) {
                format!("[{label}]: crate::manual#for-maintainers")
            } else {
                format!("[{label}]: crate::manual::{}{anchor}", name.replace('-', "_"))
            };
            assert!(for_rustdoc.lines().any(|line| line == shared), "links.md lacks {shared}");
        }
    }
}
