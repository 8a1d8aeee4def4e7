"""The commissioning subcommands. `edge-asd` loads this table through the `edge_asd.commands` entry point."""

from edge_asd.cli.group import CommandEntry

COMMANDS = {
    "calibrate": CommandEntry(f"{__name__}.calibrate:calibrate_machine", "Add reference audio to a bank."),
    "check": CommandEntry(f"{__name__}.check:check_installation", "Test the microphones, model and broker."),
    "demo": CommandEntry(f"{__name__}.demo:start_demo", "Calibrate and monitor a simulated machine."),
    "evaluate": CommandEntry(f"{__name__}.evaluate:evaluate_dataset", "Evaluate on a DCASE task 2 dataset."),
    "init": CommandEntry(f"{__name__}.init:init_config", "List the sound cards and write a config file."),
    "report": CommandEntry(f"{__name__}.report:write_report", "Write the history as one HTML file."),
    "score": CommandEntry(f"{__name__}.score:score_recordings", "Score recordings against the bank."),
    "users": CommandEntry(f"{__name__}.users:manage_users", "Manage the users of the web console."),
    "web": CommandEntry(f"{__name__}.web:start_console", "Serve the web console."),
}
