# Nothing leaves loopback, and windows are small. The stock engine needs its headroom shrunk too.
- { id: session-telemetry-otel, disabled: true }
- { id: session-log-deepseek, disabled: true }
- { id: plugin-package-inventory-deepseek, disabled: true }
- { id: session-title-llm, disabled: true }
- id: llm-deepseek
  config:
    maxTokens: 2048
    models:
      - { id: deepseek-flash, name: Scripted, contextWindow: 32768, systemPromptUpdate: in-history, toolUpdate: addition-only }
      - { id: tiny, name: Tiny, contextWindow: 4000 }
      - { id: small, name: Small, contextWindow: 16000 }
      - { id: wordy, name: Wordy, contextWindow: 32768, maxTokens: 24000 }
      - { id: vast, name: Vast, contextWindow: 1000000 }
- id: compaction-basic
  config: { headroomTokens: 4096, maxTokens: 2048 }
- insert:
    - { id: remote, name: ./remote.mjs }
