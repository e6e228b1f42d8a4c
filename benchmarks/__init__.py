"""Side-by-side measurements. See docs/performance.md."""
