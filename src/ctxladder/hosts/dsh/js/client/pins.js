// The tab's Pins section: the list of pins, and a form that pins a text.
const COLLAPSED_PIN_LENGTH = 200 // in characters

function PinText({ t, text }) {
  const [isExpanded, setIsExpanded] = useState(false)
  const characters = [...text]
  if (characters.length <= COLLAPSED_PIN_LENGTH) return span('grow pin-text', text)
  const toggleProps = { type: 'button', className: 'ctxl-link', 'aria-expanded': isExpanded, onClick: () => setIsExpanded(!isExpanded) }
  return span('grow pin-text',
    isExpanded ? `${text} ` : `${characters.slice(0, COLLAPSED_PIN_LENGTH).join('')}… `,
    h('button', toggleProps, t(isExpanded ? 'showLess' : 'showMore')))
}

function PinsSection({ t, session, openMessage, pins }) {
  const [text, setText] = useState('')
  const [mutate, { isPending, error }] = useMutation(t)

  async function submitPin(event) {
    event.preventDefault()
    if (text.trim() && await mutate('pin', { session, text })) setText('')
  }

  function renderPin({ id, reference, text: pinText, once: isTemporary }) {
    return h('li', { key: id },
      reference && h(MessageLink, { openMessage, reference }),
      h(PinText, { t, text: pinText }),
      isTemporary && h(ui.Tag, { tone: 'neutral' }, t('temporaryPin')),
      h(SmallButton, { variant: 'ghost', disabled: isPending, onClick: () => mutate('unpin', { session, pin: id }) }, t('unpin')))
  }

  return h(Section, { title: t('pins') },
    pins.length > 0 && h('ul', { className: 'ctxl-list' }, pins.map(renderPin)),
    h('form', { className: 'ctxl-row', onSubmit: submitPin },
      h(ui.Input, {
        className: 'ctxl-grow',
        value: text,
        placeholder: t('pinPlaceholder'),
        'aria-label': t('pinLabel'),
        onChange: (event) => setText(event.target.value),
      }),
      h(SmallButton, { type: 'submit' }, t('pin'))),
    error && h(Alert, { tone: 'error' }, error.message))
}
