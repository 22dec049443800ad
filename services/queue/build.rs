fn main() {
    // `sqlx::migrate!` cannot notice a new file by itself.
    println!("cargo::rerun-if-changed=../../migrations");
}
