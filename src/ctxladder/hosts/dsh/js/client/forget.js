// Forgetting a text, and the reports of the `forget` route. A report is `{ removed, remaining }`:
// for each session, what was changed, and what was left but may contain the same content.
const MAX_LISTED_REFERENCES = 40

/** Only references into the open session are links, because the dialog reads that session. */
function SessionMatchesRow({ t, session, openMessage, matches }) {
  const isOpenSession = matches.session === session
  const references = matches.messages.slice(0, MAX_LISTED_REFERENCES)
  const renderReference = (reference) =>
    (isOpenSession ? h(MessageLink, { key: reference, openMessage, reference }) : h('span', { key: reference }, reference))
  const renderCount = (key, count) => count > 0 && h('span', null, t(key, { count: formatCount(count) }))
  return h('li', null,
    span('muted', isOpenSession ? t('thisConversation') : t('otherConversation', { session: matches.session })),
    div('link-list grow',
      references.map(renderReference),
      renderCount('omittedCount', matches.messages.length - references.length),
      renderCount('abandonedMessageCount', matches.abandoned_message_count),
      renderCount('pinCount', matches.pins.length),
      renderCount('checkpointCount', matches.checkpoint_count)))
}

/** `sessions` is a report's `removed` or `remaining`. Renders nothing if it is empty. */
function MatchList({ title, sessions, ...rowProps }) {
  if (!sessions.length) return null
  return h('div', { role: 'group', 'aria-label': title },
    h('h4', null, title),
    h('ul', { className: 'ctxl-list ctxl-matches' },
      sessions.map((matches) => h(SessionMatchesRow, { key: matches.session, matches, ...rowProps }))))
}

function ForgottenMessageReport({ t, session, openMessage, reference, report }) {
  return h(Fragment, null,
    h(Alert, { tone: 'success' }, t('messageForgotten', { reference })),
    report.remaining.length
      ? h(MatchList, { t, session, openMessage, title: t('possibleQuotations'), sessions: report.remaining })
      : p('label', t('noQuotations')),
    p('muted', t('forgetTextSuggestion')))
}

/** `isApplied` is false for the report of a dry run. */
function ForgottenTextReport({ t, session, openMessage, report, isApplied }) {
  const listProps = { t, session, openMessage }
  return h(Fragment, null,
    isApplied && h(Alert, { tone: 'success' }, t('textForgotten')),
    report.removed.length
      ? h(MatchList, { ...listProps, title: t(isApplied ? 'changed' : 'willChange'), sessions: report.removed })
      : p('label', t('textNotFound')),
    h(MatchList, { ...listProps, title: t('unchangedCopies'), sessions: report.remaining }),
    p('muted', t('paraphraseNote')))
}

/** Submitting previews the change with a dry run. Editing the text discards that preview. */
function ForgetTextForm({ t, session, openMessage, formRef, onForgotten }) {
  const [text, setText] = useState('')
  const [outcome, setOutcome] = useState(null) // `{ report, previewedText }`, or `{ report }` once applied
  const [mutate, { isPending, error }] = useMutation(t)
  const isApplied = Boolean(outcome) && !outcome.previewedText
  // Compared here too, because the text may be edited while its dry run is pending.
  const isConfirming = outcome?.previewedText === text
  // The form is at the bottom of the tab, where the composer would cover the report.
  useEffect(() => {
    if (outcome) scrollToCenter(formRef.current)
  }, [outcome])

  function editText(value) {
    setText(value)
    setOutcome(null)
  }

  /** The focused button is about to unmount, so the focus moves to the input. */
  function resetForm() {
    editText('')
    formRef.current?.querySelector('input').focus()
  }

  async function previewDeletion(event) {
    event.preventDefault()
    if (isPending || !text.trim()) return
    const report = await mutate('forget', { session, text, dryRun: true })
    setOutcome(report && { report, previewedText: text })
  }

  async function forgetText() {
    const report = await mutate('forget', { session, text })
    if (!report) return
    resetForm()
    setOutcome({ report })
    onForgotten()
  }

  return div('stack',
    h('form', { ref: formRef, className: 'ctxl-row', onSubmit: previewDeletion },
      h(ui.Input, {
        className: 'ctxl-grow',
        value: text,
        placeholder: t('forgetTextPlaceholder'),
        'aria-label': t('forgetTextLabel'),
        autoComplete: 'off', // the browser must not store a secret, or send it to a spell checker
        spellCheck: false,
        onChange: (event) => editText(event.target.value),
      }),
      h(SmallButton, { type: 'submit', disabled: isPending }, t('previewChanges'))),
    (isConfirming || isApplied) && h(ForgottenTextReport, { t, session, openMessage, report: outcome.report, isApplied }),
    isConfirming && h(Alert, null, t('forgetTextWarning')),
    isConfirming && div('row',
      h(SmallButton, { disabled: isPending, onClick: resetForm }, t('cancel')),
      h(SmallButton, { disabled: isPending, onClick: forgetText, className: 'ctxl-danger' }, t('forgetPermanently'))),
    error && h(Alert, { tone: 'error' }, error.message))
}
