probes: {probe: {probe_penalty: 0.1}}
tuning: {dgsam: {method: dgsam, max_steps: 3, per_domain_batch_size: 2, averaging: swa}}
