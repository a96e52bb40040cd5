package quantize

import (
	"errors"
	"fmt"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/text/prompt"
)

// runnable returns why no engine can run the source on text, or else sets r.engine.
func (r *run) runnable() (err error) {
	r.engine, err = engine.Choose(r.source, r.options.Settings)
	if err == nil {
		_, err = prompt.Load(r.source.Meta)
	}
	return err
}

// lowerForLlama leaves out what needs zq's own engine.
func (r *run) lowerForLlama() error {
	o := r.options
	if o.Method == methodBest || o.Fold || o.Rotate || o.wantsMeasuring() {
		return errors.New("llama.cpp runs it, and best, awq, --fold, --rotate and a measured mix " +
			"need zq's own engine: use --method gptq or rtn, with --mix stock")
	}
	if r.Method == methodBest {
		r.Method = methodGPTQ
		r.notef("the method is gptq, since llama.cpp runs the model and gives no gradients")
	}
	return nil
}

// chooseMethod sets the method, the kind of mix and Importance, for a plan that has
// types worth calibrating.
func (r *run) chooseMethod(given *imatrixfile.Matrix) error {
	o := r.options
	r.Method = o.Method
	if o.Method == auto {
		r.Method = methodBest
		if o.NoCalibration {
			r.Method = methodRTN
		}
	}
	var cannotRun error
	if r.Method != methodRTN || o.Fold || (given == nil || o.Rotate) && !o.NoCalibration {
		cannotRun = r.runnable()
	}
	if cannotRun != nil {
		if o.needsEngine() || o.Calibration != "" && given == nil {
			return fmt.Errorf("it cannot be calibrated here, which leaves --method rtn and --mix stock, "+
				"with an --imatrix or without: %w", cannotRun)
		}
		r.Method = methodRTN
	} else if r.engine.Engine == engine.Llama {
		if err := r.lowerForLlama(); err != nil {
			return err
		}
	}
	if o.wantsMeasuring() || r.Method == methodBest && o.Mix == auto && !o.Pure && o.PlanFile == "" {
		r.Mix = measured
	}

	r.Folded = o.Fold
	if o.Fold {
		r.planFold()
	}

	switch {
	case r.Method != methodRTN || o.Rotate && given != nil:
		r.chooseText(given)
		if o.Rotate && given != nil && !r.storedTokens {
			return fmt.Errorf("%s is of the inputs before rotation, so --rotate can use only its tokens, "+
				"which are of another vocabulary or give way to --calibration: leave it out", o.Imatrix)
		}
	case given != nil:
		r.Importance = o.Imatrix
		if cannotRun != nil {
			r.notef("the method is rtn, since zq cannot run the model (%v)", cannotRun)
		}
		if o.Calibration != "" || o.Chunks != 0 {
			r.notef("method rtn takes all it needs from --imatrix, so --calibration and --chunks are not used")
		}
	case cannotRun != nil:
		r.notef("the method is rtn and the model is not calibrated, since zq cannot run it (%v); "+
			"an --imatrix would lower the loss", cannotRun)
	case !o.NoCalibration:
		r.Importance = r.calibrationText().Name()
	}
	if r.Importance == "" && r.mix.NeedsImportance {
		r.notef("%s loses a great deal without calibration", r.mix.Name)
	}
	return nil
}

// chooseText picks the text on which gptq and best collect their Hessians.
func (r *run) chooseText(given *imatrixfile.Matrix) {
	r.Importance = r.calibrationText().Name()
	if given == nil {
		return
	}
	why := "--calibration is given too"
	if r.options.Calibration == "" {
		lang, _ := prompt.Load(r.source.Meta) // runnable has loaded it
		switch {
		case len(given.Tokens) == 0:
			why = "it stores no tokens"
		case given.Vocabulary != lang.Fingerprint():
			why = "its tokens are of another vocabulary"
		default:
			r.Importance, r.storedTokens = r.options.Imatrix, true
			return
		}
	}
	r.notef("%s is only blended into the covariance of %s, since %s", r.options.Imatrix, r.Importance, why)
}
