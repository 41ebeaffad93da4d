# A ladder for `fit` whose result does not depend on the machine's speed.
probes:
  probe: {}
