"""Names and descriptions of the views: the types of change that a score reports. No heavy imports."""

LEVEL, PEAKS, FLUCTUATION, MODULATION = "level", "peaks", "fluctuation", "modulation"
LOST_TONE, NEW_TONE, TONE_LEVEL, NEW_RHYTHM = "lost_tone", "new_tone", "tone_level", "new_rhythm"

VIEWS = {
    LEVEL: "louder or quieter",
    PEAKS: "knocks or clicks changed",
    FLUCTUATION: "steadier or less steady",
    MODULATION: "amplitude modulation changed",
    LOST_TONE: "a tone has gone or moved",
    NEW_TONE: "a new tone",
    TONE_LEVEL: "a tone is louder or quieter",
    NEW_RHYTHM: "a new rattle or beat",
}

# Internal features and score components, which are reported under one of the names above.
FLUX, TONES, ENVELOPE, NEW_MODULATION = "flux", "tones", "envelope", "new_modulation"
REPORTED_NAMES = {FLUX: FLUCTUATION, ENVELOPE: MODULATION, NEW_MODULATION: NEW_RHYTHM}
