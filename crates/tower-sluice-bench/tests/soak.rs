//! The soak command, briefly.

use std::process::Command;

#[test]
fn a_short_soak_accounts_for_every_request() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tower-sluice-bench"));
    let output = command.args(["soak", "--length", "4s"]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("every request is accounted for"), "{text}");
}
