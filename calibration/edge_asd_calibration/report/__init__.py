"""Reports: self-contained HTML files without scripts, which open offline."""
