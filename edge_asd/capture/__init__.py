"""Sound card capture. PortAudio runs in a child process, because a stalled stream can only be killed."""
