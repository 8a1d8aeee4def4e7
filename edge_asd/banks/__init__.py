"""Operations on a machine's bank: ingesting audio, refitting, versioning, export and import."""
