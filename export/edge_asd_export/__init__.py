"""The export tool: trains, distils, quantises and exports models on a workstation."""
