from workbench.cli.main import script

raise SystemExit(script())
