"""Running the manual's code blocks. docs/architecture.md says what each kind of fence asks for."""
