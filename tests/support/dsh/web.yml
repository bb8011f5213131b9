- { id: office-to-pdf, disabled: true }
- id: deepseek-account
  config:
    platformOrigin: !!js process.env.DEEPSEEK_BASE_URL
    inferenceOrigin: !!js process.env.DEEPSEEK_BASE_URL
    allowLoopbackHttp: true
- id: workspace-controller
  config:
    documentsDirectory: !!js dshHomePath('documents')
# Two presets that a user might write.
- insert:
    - id: preset-own
      name: '@deepseek-ai/dsh-agent-preset'
      config:
        id: own
        name: Own
        plugins:
          - id: engines
            name: cordis:group
            group: true
            isolate: { compaction: true }
            config: [{ id: engine, name: '@deepseek-ai/dsh-compaction-basic' }]
    - id: preset-engineless
      name: '@deepseek-ai/dsh-agent-preset'
      config: { id: engineless, name: Engineless, plugins: [] }
