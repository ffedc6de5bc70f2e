"""The names under which hooks are registered, and so under which checkpoints store their state. Never change one."""

RESUME_STATE = "usb_simis"
METRICS = "Reporter"
SIMIS = "SimiSHook"
SIMPRO_PRIORS = "Shares"
FOC_PLATEAU = "PlateauHook"
COSSL_UPDATE = "ParamUpdateHook"
CREST_PSEUDO_LABELS = "crest_pseudo_labels"
