package text

import (
	"bytes"
	"fmt"
	"os"

	"golang.org/x/term"
)

const (
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l" // the alternate screen, no cursor, no wrapping
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	home        = "\x1b[H"
	clearLine   = "\x1b[K"
	clearBelow  = "\x1b[J"
)

// Screen is a terminal that a live view has taken over.
type Screen struct {
	saved *term.State
}

// OpenScreen takes over the terminal, and calls quit when q or Ctrl-C is
// pressed. It returns nil unless standard input and output are both a terminal.
func OpenScreen(quit func()) *Screen {
	if !term.IsTerminal(int(os.Stdout.Fd())) {
		return nil
	}
	saved, err := term.MakeRaw(int(os.Stdin.Fd()))
	if err != nil {
		return nil
	}
	fmt.Print(enterScreen)
	go func() {
		defer quit()
		for keys := make([]byte, 64); ; {
			if n, err := os.Stdin.Read(keys); err != nil || bytes.ContainsAny(keys[:n], "qQ\x03") {
				return
			}
		}
	}()
	return &Screen{saved}
}

// Draw replaces the screen's contents with as many lines of a table as fit.
func (s *Screen) Draw(fill func(*Table)) error {
	var page bytes.Buffer
	t := NewTable(&page)
	fill(t)
	_ = t.Flush() // a Buffer takes everything
	lines := bytes.Split(page.Bytes(), []byte("\n"))
	if _, height, err := term.GetSize(int(os.Stdout.Fd())); err == nil && height > 0 {
		lines = lines[:min(len(lines), height)]
	}
	_, err := fmt.Printf("%s%s%s", home, bytes.Join(lines, []byte(clearLine+"\r\n")), clearBelow)
	return err
}

// Close gives the terminal back as it was.
func (s *Screen) Close() error {
	fmt.Print(leaveScreen)
	return term.Restore(int(os.Stdin.Fd()), s.saved)
}
