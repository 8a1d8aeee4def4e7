from edge_asd_export.cli import main

main(prog_name="edge-asd-export")
