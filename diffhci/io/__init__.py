"""Files: FITS, tables, TOML, instruments and result folders."""
