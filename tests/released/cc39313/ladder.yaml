probes: {probe: {probe_penalty: 0.01}}
