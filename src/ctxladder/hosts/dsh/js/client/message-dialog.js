// The dialog that shows one archived message, with actions to pin, restore and forget it.
function scrollToCenter(element) {
  element?.scrollIntoView({ block: 'center' })
}

/** One page of a message's text. `page.next` is the offset of the following page, if there is one. */
function MessagePage({ t, session, reference, page }) {
  const [isExpanded, setIsExpanded] = useState(false)
  const continuation = isExpanded
    ? h(NextMessagePage, { t, session, reference, offset: page.next })
    : h(SmallButton, { onClick: () => setIsExpanded(true) }, t('showMore'))
  return h(Fragment, null, h(HighlightedText, { segments: page.text, matchRef: scrollToCenter }), page.next && continuation)
}

function NextMessagePage({ t, session, reference, offset }) {
  const query = useQuery(t, 'original', { session, reference, offset })
  return h(QueryResult, { t, query }, (page) => h(MessagePage, { t, session, reference, page }))
}

/** Returns the key of the text that says whether the model sees `message`. */
function describeVisibility({ cut, shown, truncated, pins }, { position, reference }) {
  if (position >= cut || shown.includes(position)) return truncated.includes(position) ? 'truncatedInView' : 'inView'
  return pins.some((pin) => pin.reference === reference) ? 'inViewFromNextStep' : 'outOfView'
}

/** `match` is the character range to highlight. `onForgetText` opens the form for forgetting a text. */
function MessageDialog({ t, session, openMessage, reference, match, overview, onClose, onForgetText }) {
  const query = useQuery(t, 'original', { session, reference, offset: 0, match })
  const [mutate, { isPending, error, result, completedRoute }] = useMutation(t)
  const [isConfirming, setIsConfirming] = useState(false)
  const textRef = useRef()
  const message = query.data
  const visibilityKey = message && describeVisibility(overview, message)
  const isForgotten = completedRoute === 'forget' || overview.forgotten.includes(message?.position)
  const pin = overview.pins.find((candidate) => candidate.reference === reference && !candidate.once)

  function closeConfirmation() {
    textRef.current?.focus() // the focused button is about to unmount
    setIsConfirming(false)
  }

  async function forgetMessage() {
    await mutate('forget', { session, reference })
    closeConfirmation()
  }

  function renderButton(labelKey, onClick, props) {
    return h(SmallButton, { key: labelKey, onClick, disabled: isPending, ...props }, t(labelKey))
  }

  function renderActions() {
    if (isForgotten) return [renderButton('forgetText', onForgetText)]
    if (isConfirming) {
      return [
        renderButton('cancel', closeConfirmation, { autoFocus: true }),
        renderButton('forgetPermanently', forgetMessage, { className: 'ctxl-danger' }),
      ]
    }
    return [
      renderButton('forget', () => setIsConfirming(true), { className: 'ctxl-danger ctxl-align-start', variant: 'ghost' }),
      visibilityKey === 'outOfView' && renderButton('restore', () => mutate('restore', { session, reference })),
      // "Pin" and "Unpin" share a React key, so that the button keeps the focus when it toggles.
      pin
        ? renderButton('unpin', () => mutate('unpin', { session, pin: pin.id }), { key: 'pin' })
        : renderButton('pin', () => mutate('pin', { session, text: reference })),
    ]
  }

  function renderOutcome() {
    if (completedRoute === 'forget') return h(ForgottenMessageReport, { t, session, openMessage, reference, report: result })
    return h(Alert, { tone: 'success' }, t(`completed_${completedRoute}`))
  }

  const modalProps = {
    open: true,
    onClose,
    closeLabel: t('close'),
    className: 'ctxl-dialog',
    title: t('messageTitle', { reference }),
    description: message && `${t(`role_${message.role}`)} · ${message.day} · ${t(visibilityKey)}`,
    footer: message && renderActions(),
  }
  return h(ui.Modal, modalProps, div('page stack',
    h(QueryResult, { t, query }, (page) =>
      h(TextBlock, { label: reference, elementRef: textRef }, h(MessagePage, { t, session, reference, page }))),
    isConfirming && h(Alert, null, t('forgetMessageWarning')),
    error && h(Alert, { tone: 'error' }, error.message),
    completedRoute && !isConfirming && renderOutcome()))
}
