package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/viper"
	"go.yaml.in/yaml/v3"
)

// decode parses a file's text. Its errors give the line.
func decode(format string, data []byte) (map[string]any, error) {
	decoder, err := viper.NewCodecRegistry().Decoder(format)
	if err != nil {
		return nil, err
	}
	members := map[string]any{}
	if err := decoder.Decode(data, members); err != nil {
		return nil, explain(err, data)
	}
	if format == "toml" { // which forbids all that is ambiguous
		return members, nil
	}
	return members, checkAmbiguities(data)
}

var (
	noBreakSpace = regexp.MustCompile(`(?m)^[^#\n]*\x{a0}`)
	tabIndent    = regexp.MustCompile(`(?m)^ *\t`)
)

// explain adds to a syntax error its line, and a cause that cannot be seen in an editor.
func explain(err error, data []byte) error {
	line := func(offset int) int { return 1 + bytes.Count(data[:offset], []byte("\n")) }
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		err = fmt.Errorf("json: line %d: %w", line(int(syntax.Offset)), err)
	} else if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		row, _ := syntax.Position()
		err = fmt.Errorf("line %d: %w", row, err)
	} else if at := tabIndent.FindIndex(data); at != nil {
		err = fmt.Errorf("%w; line %d is indented with a tab, and YAML needs spaces", err, line(at[0]))
	}
	if at := noBreakSpace.FindIndex(data); at != nil {
		err = fmt.Errorf("%w; line %d has a no-break space in place of a plain one", err, line(at[0]))
	}
	return err
}

// checkAmbiguities refuses what the decoders would settle in silence. JSON is read as the YAML that it is.
func checkAmbiguities(data []byte) error {
	documents := yaml.NewDecoder(bytes.NewReader(data))
	for n := 0; ; n++ {
		var document yaml.Node
		if documents.Decode(&document) != nil {
			return nil //nolint:nilerr // the end, or JSON that only its own decoder takes
		}
		if n > 0 && len(document.Content) > 0 && len(document.Content[0].Content) > 0 {
			return fmt.Errorf("line %d: a second document would be ignored; remove the ---", document.Line)
		}
		if err := checkNode(&document); err != nil {
			return err
		}
	}
}

var leadingZero = regexp.MustCompile(`^0\d+$`)

func checkNode(node *yaml.Node) error {
	if node.Tag == "!!int" && leadingZero.MatchString(node.Value) {
		return fmt.Errorf("line %d: YAML would read %s as octal; remove the leading zero", node.Line, node.Value)
	}
	keys := map[string]bool{}
	for i, child := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 0 {
			if keys[child.Value] {
				return fmt.Errorf("line %d: the key %q is given twice; keep one", child.Line, child.Value)
			}
			keys[child.Value] = true
		}
		if err := checkNode(child); err != nil {
			return err
		}
	}
	return nil
}
